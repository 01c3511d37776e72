"""Real clients that keep working through a test's faults, and the verdict on what they saw."""

import threading
import time
from array import array
from bisect import bisect
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import mq
from tests.history.checker import check
from tests.history.history import History, Outcome, tag
from tests.waiting import eventually

PATIENCE_SECONDS = 90


class Writes:
    """A context manager: a producer that sends to each partition in turn, into `history`.

    It makes `burst` sends and then waits `pause` seconds, whether or not they are acknowledged.
    """

    def __init__(self, servers, topic, *, value_bytes=200, burst=20, pause=0.01, compression=None):
        self.servers, self.topic = servers, topic
        self.history = History()
        self.errors = Counter()  # of failed sends, by class
        self.sends = self.history.add_producer()
        with mq.Admin(servers) as admin:
            self.partitions = range(len(admin.describe_topic(topic).partitions))
        self._padding = bytes(value_bytes)
        self._burst, self._pause, self._compression = burst, pause, compression
        self._acknowledged_at = defaultdict(partial(array, "d"))  # by partition
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor()
        self._jobs = []

    def __enter__(self):
        self._jobs.append(self._threads.submit(self._produce))
        return self

    def __exit__(self, *exception):
        """It does not wait for the clients, whose cluster may be gone. `stop` does."""
        self._stopping.set()

    def stop(self):
        self._stopping.set()
        self._threads.shutdown()
        for job in self._jobs:
            job.result()

    def flows(self):
        """Wait until a record sent from now on has been acknowledged on every partition."""
        first = len(self.sends.outcomes)

        def all_acknowledged():
            fresh = zip(self.sends.outcomes[first:], self.sends.partitions[first:], strict=False)
            return self._covers(p for outcome, p in fresh if outcome == Outcome.ACKNOWLEDGED)

        eventually(all_acknowledged, PATIENCE_SECONDS)

    def longest_gap(self, since):
        """The seconds that any partition went without an acknowledgement, from then until now."""
        now = time.monotonic()
        return max(
            later - earlier
            for times in map(self._acknowledged_at.__getitem__, self.partitions)
            for earlier, later in pairwise([since, *times[bisect(times, since) :], now])
        )

    def read_into(self, reads, **options):
        with mq.Consumer(self.servers, self.topic, until="end", **options) as consumer:
            for record in consumer:
                reads.read(record.partition, record.offset, record.value)

    def _check_running(self):
        for job in self._jobs:
            assert not job.done(), job.result()

    def _key_of(self, send):
        """The number of its key, where the order of each key is to be checked."""
        return 0

    def _covers(self, partitions):
        self._check_running()
        return len(set(partitions)) == len(self.partitions)

    def _record(self, send):
        """The partition, the key and the value of a send."""
        return send % len(self.partitions), None, tag(send) + self._padding

    def _produce(self):
        options = {"timeout": PATIENCE_SECONDS, "compression": self._compression}
        with mq.Producer(self.servers, **options) as producer:
            while not self._stopping.is_set():
                for _ in range(self._burst):
                    send = self.sends.invoke(self._key_of(len(self.sends.outcomes)))
                    partition, key, value = self._record(send)
                    delivery = producer.send(self.topic, value, key, partition=partition)
                    delivery.add_done_callback(partial(self._note_outcome, send))
                time.sleep(self._pause)

    def _note_outcome(self, send, delivery):
        try:
            stored = delivery.result()
        except mq.Error as error:
            self.errors[type(error)] += 1
            self.sends.fail(send, maybe_written=error.maybe_written)
        else:
            self._acknowledged_at[stored.partition].append(time.monotonic())
            self.sends.acknowledge(send, stored.partition, stored.offset)


class Traffic(Writes):
    """The producer, and one consumer that follows it."""

    def __enter__(self):
        self._reads = self.history.add_consumer("the live consumer")
        self._jobs.append(self._threads.submit(self._consume))
        return super().__enter__()

    def flows(self):
        """Wait until a record sent from now on has been read from every partition."""
        first = len(self.sends.outcomes)
        seen = len(self._reads.sends)

        def all_read():
            fresh = zip(self._reads.partitions[seen:], self._reads.sends[seen:], strict=False)
            return self._covers(partition for partition, send in fresh if send >= first)

        eventually(all_read, PATIENCE_SECONDS)

    def anomalies(self):
        """Once stopped: read the topic back, and judge the history."""
        self.read_into(self.history.final)
        return check(self.history)

    def _consume(self):
        options = {"timeout": PATIENCE_SECONDS, "on_data_loss": "raise"}
        with mq.Consumer(self.servers, self.topic, **options) as consumer:
            while not self._stopping.is_set():
                for record in consumer.poll(0.1):
                    self._reads.read(record.partition, record.offset, record.value)


class Load(Traffic):
    """Leaving it fails the test unless every send was acknowledged and there is no anomaly."""

    def __exit__(self, error_type, *exception):
        self.stop()
        if error_type is None:
            assert self.anomalies() == []
            assert self.history.count(Outcome.ACKNOWLEDGED) == len(self.sends.outcomes) > 0
