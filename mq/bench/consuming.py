"""A consumer's load: reading a filled topic over and over, or following the producers."""

import time
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Literal

from mq import Admin, Consumer, Error, Record
from mq.bench.job import Finish, Job, JobResult
from mq.bench.latency import LatencyCounts
from mq.bench.messages import pool_length

_RECORDS_BETWEEN_CLOCKS = 1024
_POLL_SECONDS = 0.1
_FORMING_SECONDS = 60


class Rereading:
    """Reads its partitions from start to end, again and again, until the time is up."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._consumer = _connect(job, "earliest")
        self._partitions = [number for _, number in self._consumer.assignment()]
        with Admin(job.servers, credentials=job.credentials) as admin:
            described = admin.describe_topic(job.topic).partitions
        self._stored = sum(
            (described[number].end_offset or 0) - (described[number].start_offset or 0)
            for number in self._partitions
        )
        self.done = 0

    def run(self, start: float) -> JobResult:
        end = start + self._job.settings.duration_seconds
        with self._consumer:
            while self._stored:
                self._read_through(end)
                if time.monotonic() >= end:
                    break
            return JobResult(
                self.done, time.monotonic(), LatencyCounts().encode(), self._consumer.transports()
            )

    def _read_through(self, end: float) -> None:
        records = iter(self._consumer)
        for read in range(0, self._stored, _RECORDS_BETWEEN_CLOCKS):
            count = min(_RECORDS_BETWEEN_CLOCKS, self._stored - read)
            for record in islice(records, count):
                _ = record.value
            self.done += count
            if time.monotonic() >= end:
                return
        for partition in self._partitions:
            self._consumer.seek(self._job.topic, partition, "earliest")


class Following:
    """Reads what the producers send, and times each message from when it was due to be sent."""

    def __init__(self, job: Job, parent: Connection) -> None:
        self._job = job
        self._parent = parent
        self._consumer = _connect(job, "latest")
        # So that it is connected, and its fetches wait, before the start.
        self._consumer.poll(_POLL_SECONDS)
        self._latencies = LatencyCounts()
        self._warm_up_messages = job.settings.warm_up_messages
        self._pool_length = pool_length(job.settings)
        self.done = 0

    def run(self, start: float) -> JobResult:
        finish: Finish | None = None
        received_at = next_look = start
        with self._consumer:
            while finish is None or not self._has_reached(finish):
                records = self._consumer.poll(_POLL_SECONDS)
                now = time.monotonic()
                if records:
                    received_at = now
                    self._count(records, now - start)
                if now >= next_look:
                    next_look = now + _POLL_SECONDS
                    if self._parent.poll():
                        finish = self._parent.recv()
            transports = self._consumer.transports()
        return JobResult(self.done, received_at, self._latencies.encode(), transports)

    def _count(self, records: list[Record], elapsed: float) -> None:
        self.done += len(records)
        settings = self._job.settings
        if settings.rate is not None:
            interval = settings.producers / settings.rate
            now = elapsed + self._warm_up_messages * interval
            first = self._warm_up_messages + round(settings.untimed_seconds / interval)
            self._latencies.add_ages(records, now, interval, self._pool_length, first)

    def _has_reached(self, finish: Finish) -> bool:
        return all(
            self._consumer.position(self._job.topic, partition) >= finish.end_offsets[partition]
            for _, partition in self._consumer.assignment()
        )


def _connect(job: Job, start: Literal["earliest", "latest"]) -> Consumer:
    settings = job.settings
    connect = partial(
        Consumer,
        job.servers,
        job.topic,
        start=start,
        on_data_loss="raise",
        credentials=job.credentials,
        transport=settings.transport,
    )
    if settings.group:
        group = settings.group_names(job.topic)[job.number // settings.consumers]
        consumer = connect(group=group, commit=settings.group)
        _await_the_others(job, group, consumer)
    else:
        consumer = connect(partitions=settings.partitions_of(job.number))
    consumer.assignment()
    return consumer


def _await_the_others(job: Job, name: str, consumer: Consumer) -> None:
    """Give up and take on partitions until the group is whole, so that none moves under load."""
    settings, deadline = job.settings, time.monotonic() + _FORMING_SECONDS
    with Admin(job.servers, credentials=job.credentials) as admin:
        while time.monotonic() < deadline:
            consumer.assignment()
            group = admin.describe_group(name)
            owned = [each for each in group.partitions if each.member and not each.moving]
            placed = [each for each in owned if each.committed is not None]
            if (len(group.members), len(placed)) == (settings.consumers, settings.partitions):
                return
            time.sleep(_POLL_SECONDS)
    raise Error(f"The benchmark's group did not settle within {_FORMING_SECONDS} s.")
