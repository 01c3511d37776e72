"""What clients do during a run. They use the SDK's state machines, and write the history."""

import math
import sys
from functools import partial
from typing import Protocol

from mq.client import calls
from mq.client.accumulator import ProducerSettings
from mq.client.fetcher import Fetcher, FetchSettings
from mq.client.intake import Entry
from mq.client.reader import Reader, take
from mq.client.sender import Sender
from mq.client.subscription import Subscription
from mq.protocol.errors import CorruptRecord, Error, StorageFailed, Unavailable
from tests.history.history import Outcome, tag
from tests.simulation.client import Client
from tests.simulation.events import Violation
from tests.simulation.shape import TOPIC

_SEND_GAP_SECONDS = 0.9
_SEEK_GAP_SECONDS = 6.0
_REST_SECONDS = 0.3


class Workload(Protocol):
    """Made with the world as its argument, once the topic exists, and busy from then on."""

    def hurry(self) -> None:
        """A fault is about to strike: put something in flight."""

    def finish(self) -> None:
        """The cluster has recovered. Show that it works, and start nothing after that."""

    def unfinished(self) -> str | None:
        """What it still waits for, if anything."""


class Producing:
    """An idempotent producer, which goes on after its sends fail."""

    def __init__(self, world):
        self._world = world
        self._sends = world.history.add_producer()
        name = f"producer {self._sends.producer}"
        self._client = Client(world, name, world.shape.client_timeout_seconds)
        self._buffer = Sender(self._client.session, ProducerSettings(), wait=_done).accumulator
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
            yield self._client.session.now + _REST_SECONDS
        for partition in range(self._world.shape.partitions):
            yield from self._send(partition, must_succeed=True)

    def _send(self, partition, *, must_succeed=False):
        world, send = self._world, self._sends.invoke()
        value = tag(send) + bytes(world.random.randrange(world.shape.value_bytes))
        entry = Entry(value, None, b"", partition, int(world.clock.time() * 1000))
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


def _done(outcome, _timeout):
    assert outcome.done, "a simulated client never blocks"


class Reading:
    """A consumer that reads every partition from its start."""

    def __init__(self, world, reads):
        self._world = world
        self._reads = reads
        self._client = Client(world, reads.consumer, world.shape.client_timeout_seconds)
        session = self._client.session
        fetcher = Fetcher(session, FetchSettings())
        subscription = Subscription(session, fetcher, [TOPIC], None, "earliest")
        self._reader = Reader(session, fetcher, subscription)
        self._positions = [0] * world.shape.partitions
        for partition in range(world.shape.partitions):
            reads.seek(partition, 0)
        self._client.start(self._read())

    def unfinished(self):
        watcher = self._world.watcher
        for partition_id, committed in watcher.committed.items():
            position = self._positions[partition_id.number]
            if max(position, watcher.retained_from[partition_id.number]) < len(committed):
                return f"{self._client} is at {position} of {len(committed)} in {partition_id}"
        return None

    def _read(self):
        session = self._client.session
        while True:
            try:
                yield from self._poll()
            except (Unavailable, CorruptRecord, StorageFailed) as error:
                self._world.clock.note(self._client, "%r", error)
                yield from calls.sleep(session, session.now + _REST_SECONDS)
            except Error as error:
                raise Violation(f"{self._client} fails: {error!r}") from error

    def _poll(self):
        for record in take((yield from self._reader.cursors(math.inf)), sys.maxsize):
            partition, offset = record.partition, record.offset
            if self._positions[partition] < offset <= self._world.watcher.retained_from[partition]:
                self._reads.seek(partition, offset)
            self._world.clock.note(
                self._client, "reads send %s at %d/%d", record.value[:8].hex(), partition, offset
            )
            self._reads.read(partition, offset, record.value)
            self._positions[partition] = offset + 1


class Consuming(Reading):
    """Now and then it goes back, which also brings latent damage to light."""

    def __init__(self, world):
        history = world.history
        super().__init__(world, history.add_consumer(f"consumer {len(history.consumers)}"))
        self._seek_at = self._next_seek()

    def hurry(self):
        pass

    def finish(self):
        self._seek_at = math.inf

    def _next_seek(self):
        return self._world.clock.now + self._world.random.expovariate(1 / _SEEK_GAP_SECONDS)

    def _poll(self):
        yield from super()._poll()
        if self._world.clock.now >= self._seek_at:
            self._seek_at = self._next_seek()
            partition = self._world.random.randrange(len(self._positions))
            offset = self._world.random.randint(0, self._positions[partition])
            yield from self._reader.seek((TOPIC, partition), offset)
            self._reads.seek(partition, offset)
            self._positions[partition] = offset


PLAIN = (Producing, Producing, Consuming)
