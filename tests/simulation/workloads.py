"""What clients do during a run. They use the SDK's state machines, and write the history."""

import math
import sys
from functools import partial

from mq.client.consumer.buffer import take
from mq.client.consumer.core import StandaloneConsumerCore
from mq.client.consumer.fetcher import Fetcher, FetchSettings
from mq.client.consumer.poller import PollRequest
from mq.client.net import calls
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.append import PendingRecord
from mq.client.producer.sender import Sender
from mq.protocol.errors import CorruptRecord, Error, StorageFailed, Unavailable
from tests.history.history import Outcome, tag
from tests.simulation.client import Client
from tests.simulation.events import Violation
from tests.simulation.shape import TOPIC

_SEND_GAP_SECONDS = 0.9
_SEEK_GAP_SECONDS = 6.0
REST_SECONDS = 0.3
OUTAGES = (Unavailable, CorruptRecord, StorageFailed)


class Workload:
    """Made with the world as its argument, once the topics exist, and busy from then on."""

    def hurry(self):
        """A fault is about to strike: put something in flight."""

    def finish(self):
        """The cluster has recovered. Show that it works, and start nothing after that."""

    def unfinished(self):
        """What it still waits for, if anything."""

    def anomalies(self):
        """What its clients saw that they should not have, beyond what `checker.check` finds."""
        return []

    def inspect(self):
        """At the end, look at what clients cannot see. Raises `Violation`."""


class Producing(Workload):
    """An idempotent producer, which goes on after its sends fail."""

    def __init__(self, world):
        self._world = world
        self._sends = world.history.add_producer()
        name = f"producer {self._sends.producer}"
        self._client = Client(world, name, world.shape.client_timeout_seconds)
        self._buffer = Sender(self._client.session, ProducerSettings(), never_wait).accumulator
        self._wanted = []
        self._last_task = None
        self._client.start(self._send_wanted())
        self._client.call(self._send_now_and_then)

    def hurry(self):
        self._client.call(self._want_some)

    def finish(self):
        self._last_task = self._client.start(self._send_to_all())

    def unfinished(self):
        waiting = len(self._wanted) + self._sends.outcomes.count(Outcome.PENDING)
        is_done = self._last_task.done and not waiting
        return None if is_done else f"{self._client} has {waiting} sends open"

    def _send_now_and_then(self):
        if self._last_task is None:
            self._want_some()
            gap = self._world.random.expovariate(1 / _SEND_GAP_SECONDS)
            self._client.after(gap, self._send_now_and_then)

    def _want_some(self):
        random, partitions = self._world.random, self._world.shape.partitions
        self._wanted += [random.randrange(partitions) for _ in range(random.randint(1, 5))]

    def _send_wanted(self):
        while True:
            while self._wanted:
                yield from self._send(self._wanted.pop())
            yield math.inf

    def _send_to_all(self):
        # A record shares the deadline of the batch that it joins, so older ones go first.
        while self._wanted or Outcome.PENDING in self._sends.outcomes:
            yield self._client.session.now + REST_SECONDS
        for partition in range(self._world.shape.partitions):
            yield from self._send(partition, must_succeed=True)

    def _next_entry(self, partition):
        world, send = self._world, self._sends.invoke()
        value = tag(send) + bytes(world.random.randrange(world.shape.value_bytes))
        return send, PendingRecord(value, None, b"", partition, int(world.clock.time() * 1000))

    def _send(self, partition, *, must_succeed=False):
        send, entry = self._next_entry(partition)
        try:
            delivery = yield from self._buffer.send(TOPIC, entry)
        except Error as error:
            self._failed(send, error, must_succeed)
        else:
            delivery.add_done_callback(partial(self._resolved, send, must_succeed))

    def _resolved(self, send, must_succeed, delivery):
        if error := delivery.exception():
            self._failed(send, error, must_succeed)
            return
        receipt = delivery.result()
        self._world.clock.note(self._client, "send %x is acknowledged: %s", send, receipt)
        self._sends.acknowledge(send, receipt.partition, receipt.offset)

    def _failed(self, send, error, must_succeed):
        certainty = "may have been written" if error.maybe_written else "was not written"
        self._world.clock.note(self._client, "send %x %s: %r", send, certainty, error)
        self._sends.fail(send, maybe_written=error.maybe_written)
        if must_succeed:
            # From an event of its own, since the SDK swallows what a callback raises.
            text = f"{self._client} fails on a healthy cluster: {error!r}"
            self._world.clock.after(0, self._world.breach, text)


def never_wait(_operation):
    raise AssertionError("a simulated client never blocks")


class Reading:
    """A consumer that reads the committed records of every partition from its start."""

    def __init__(self, world, reads, topics):
        self._world = world
        self._reads = reads
        self._client = Client(world, reads.consumer, world.shape.client_timeout_seconds)
        session = self._client.session
        self._fetcher = Fetcher(session, FetchSettings(on_data_loss="log"))
        self._core = StandaloneConsumerCore(session, self._fetcher, topics, None, "earliest")
        self._topics = topics
        self._positions = {(t, n): 0 for t in topics for n in range(world.shape.partitions)}
        for name in self._positions:
            reads.seek(world.shape.place(*name), 0)
        self._client.start(self._read())

    def unfinished(self):
        watcher = self._world.watcher
        for topic in self._topics:
            for partition in watcher.partitions_of(topic):
                number, end = partition.id.number, len(watcher.committed[partition.id])
                state = self._fetcher.partitions.get((topic, number))
                position = 0 if state is None or state.offset is None else state.position
                if max(position, watcher.retained_from[number]) < end:
                    return f"{self._client} is at {position} of {end} in {topic}/{number}"
        return None

    def _read(self):
        session = self._client.session
        while True:
            try:
                yield from self._poll()
            except OUTAGES as error:
                self._world.clock.note(self._client, "%r", error)
                yield from calls.sleep(session, session.now + REST_SECONDS)
            except Error as error:
                raise Violation(f"{self._client} fails: {error!r}") from error

    def _poll(self):
        result = yield from self._core.poll(PollRequest(math.inf, sys.maxsize))
        for record in take(result.cursors, sys.maxsize):
            self._take(record)

    def _take(self, record):
        world, name, offset = self._world, (record.topic, record.partition), record.offset
        place = world.shape.place(*name)
        if name not in self._positions:  # The topic has grown.
            self._positions[name] = 0
            self._reads.seek(place, 0)
        if self._positions[name] < offset <= world.watcher.retained_from[record.partition]:
            self._reads.seek(place, offset)
        send = record.value[:8].hex()
        world.clock.note(self._client, "reads send %s at %s/%d/%d", send, *name, offset)
        self._reads.read(place, offset, record.value)
        world.handled[self._reads.consumer].append(self._reads.sends[-1])
        self._positions[name] = offset + 1


class Consuming(Reading, Workload):
    """Now and then it goes back, which also brings latent damage to light."""

    def __init__(self, world):
        reads = world.history.add_consumer(f"consumer {len(world.history.consumers)}")
        super().__init__(world, reads, world.shape.streams)
        self._seek_at = self._next_seek()

    def finish(self):
        self._seek_at = math.inf

    def _next_seek(self):
        return self._world.clock.now + self._world.random.expovariate(1 / _SEEK_GAP_SECONDS)

    def _poll(self):
        yield from super()._poll()
        if self._world.clock.now >= self._seek_at:
            self._seek_at = self._next_seek()
            name = self._world.random.choice(list(self._positions))
            offset = self._world.random.randint(0, self._positions[name])
            yield from self._core.seek(name, offset)
            self._reads.seek(self._world.shape.place(*name), offset)
            self._positions[name] = offset
