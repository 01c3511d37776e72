"""Real clients that keep working through a test's faults, and the verdict on what they saw."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mq
from tests.history.checker import check
from tests.history.history import History, Outcome, tag
from tests.waiting import eventually

PATIENCE_SECONDS = 90
_BURST = 20


class Load:
    """A context manager: one producer and one consumer on a topic that exists.

    Leaving it reads the topic back and fails unless every send was acknowledged and the history
    has no anomaly.
    """

    def __init__(self, servers, topic, *, value_bytes=200, pause=0.01):
        self.history = History()
        self._servers, self._topic = servers, topic
        self._padding = bytes(value_bytes)
        self._pause = pause
        self._sends = self.history.add_producer()
        self._reads = self.history.add_consumer("the live consumer")
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor()
        with mq.Admin(servers) as admin:
            self._partitions = len(admin.describe_topic(topic).partitions)

    def __enter__(self):
        self._jobs = [self._threads.submit(job) for job in (self._produce, self._consume)]
        return self

    def __exit__(self, error_type, *exception):
        self._stopping.set()
        self._threads.shutdown()
        if error_type is None:
            for job in self._jobs:
                job.result()
            with mq.Consumer(self._servers, self._topic, until="end") as consumer:
                for record in consumer:
                    self.history.final.read(record.partition, record.offset, record.value)
            assert check(self.history) == []
            assert self.history.count(Outcome.ACKNOWLEDGED) == len(self._sends.outcomes) > 0

    def flows(self):
        """Wait until a record sent from now on has been read from every partition."""
        first = len(self._sends.outcomes)
        seen = len(self._reads.sends)

        def all_read():
            for job in self._jobs:
                assert not job.done(), job.result()
            fresh = zip(self._reads.partitions[seen:], self._reads.sends[seen:], strict=False)
            return (
                len({partition for partition, send in fresh if send >= first}) == self._partitions
            )

        eventually(all_read, PATIENCE_SECONDS)

    def _produce(self):
        with mq.Producer(self._servers, timeout=PATIENCE_SECONDS) as producer:
            while not self._stopping.is_set():
                for _ in range(_BURST):
                    send = self._sends.invoke()
                    partition = send % self._partitions
                    value = tag(send) + self._padding
                    delivery = producer.send(self._topic, value, partition=partition)
                    delivery.add_done_callback(partial(self._note_outcome, send))
                time.sleep(self._pause)

    def _note_outcome(self, send, delivery):
        try:
            stored = delivery.result()
        except mq.Error as error:
            self._sends.fail(send, maybe_written=error.maybe_written)
        else:
            self._sends.acknowledge(send, stored.partition, stored.offset)

    def _consume(self):
        options = {"timeout": PATIENCE_SECONDS, "on_data_loss": "raise"}
        with mq.Consumer(self._servers, self._topic, **options) as consumer:
            while not self._stopping.is_set():
                for record in consumer.poll(0.1):
                    self._reads.read(record.partition, record.offset, record.value)
