"""A producer's load: one `send()` call for each message, flat out or on a schedule."""

import math
import time
from functools import partial

from mq import Delivery, Error, Producer
from mq.bench.job import Job, JobResult
from mq.bench.latency import LatencyCounts
from mq.bench.messages import Messages
from mq.bench.settings import Workload

_BURST_MESSAGES = 1024
_BURST_BYTES = 512 << 10
"""A burst takes about half a millisecond to send, and gives one sample of acknowledgement time."""

_TICK_SECONDS = 0.001
"""A producer that has caught up with its schedule wakes no more often than this."""

_GRACE_SECONDS = 1.0
"""How long after the end a producer that is behind its schedule goes on."""


class Producing:
    def __init__(self, job: Job) -> None:
        self._settings = settings = job.settings
        self._topic = job.topic
        self._messages = Messages(settings, job.number)
        self._latencies = LatencyCounts()
        self._one_at_a_time = settings.workload is Workload.SINGLE
        fitting = max(1, min(_BURST_MESSAGES, _BURST_BYTES // settings.size_bytes))
        self._burst_length = 1 if self._one_at_a_time else fitting
        self._producer = Producer(
            job.servers,
            acks=settings.acks,
            linger=settings.linger_seconds,
            compression=settings.compression,
            buffer_bytes=settings.buffer_bytes,
            credentials=job.credentials,
            transport=settings.transport,
        )
        self._warm_up_messages = settings.warm_up_messages
        while self._sent < 0:
            self._send(self._messages.take(-self._sent))
        self._producer.flush()
        self._failure: Error | None = None
        self._timed_from = -math.inf
        self.done = 0

    @property
    def _sent(self) -> int:
        return self._messages.taken - self._warm_up_messages

    def run(self, start: float) -> JobResult:
        settings = self._settings
        end = start + settings.duration_seconds
        total = settings.messages_per_producer
        if total is None:
            most = (settings.most_bytes or math.inf) / settings.size_bytes / settings.producers
            while (now := time.monotonic()) < end and self._sent < most:
                self._send_burst(self._burst_length, now)
        elif settings.rate is None:
            while self._sent < total:
                self._send_burst(total - self._sent, time.monotonic())
        else:
            self._timed_from = start + settings.untimed_seconds
            self._follow_schedule(start, end, total, settings.producers / settings.rate)
        # This raises unless every send was acknowledged.
        self._producer.flush()
        finished_at, transports = time.monotonic(), self._producer.transports()
        self._producer.close()
        if self._failure:
            raise self._failure
        return JobResult(self._sent, finished_at, self._latencies.encode(), transports)

    def _follow_schedule(self, start: float, end: float, total: int, interval: float) -> None:
        """The nth message is due at `start + n * interval`, however late the ones before it are."""
        now = start
        # The time is read after the test, so a producer that was paused still sends one burst.
        while self._sent < total and now < end + _GRACE_SECONDS:
            now = time.monotonic()
            due = min(total, math.floor((now - start) / interval) + 1)
            if self._sent < due:
                self._send_burst(due - self._sent, start + self._sent * interval)
            if due <= self._sent < total:
                wake = max(now + _TICK_SECONDS, start + self._sent * interval)
                time.sleep(max(0.0, wake - time.monotonic()))

    def _send_burst(self, most: int, due_at: float) -> None:
        """Time a burst from when its first message was due to the acknowledgement of its last."""
        if self._failure:
            raise self._failure
        delivery = self._send(self._messages.take(min(most, self._burst_length)))
        delivery.add_done_callback(partial(self._acknowledged, due_at, self._sent))
        if self._one_at_a_time:
            delivery.result()

    def _send(self, values: list[memoryview]) -> Delivery:
        send, topic = self._producer.send, self._topic
        if self._settings.keys:
            for value, key in zip(values, self._messages.keys, strict=False):
                delivery = send(topic, value, key)
        else:
            for value in values:
                delivery = send(topic, value)
        return delivery

    def _acknowledged(self, due_at: float, sent: int, delivery: Delivery) -> None:
        try:
            delivery.result()
        except Error as error:
            self._failure = error
        else:
            if due_at >= self._timed_from:
                self._latencies.add(time.monotonic() - due_at)
            self.done = max(self.done, sent)
