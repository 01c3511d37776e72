"""One run from beginning to end: set up, load, check, report, clean up."""

import logging
import time
from collections.abc import Callable

from mq import Consumer
from mq.bench.faults import ClusterWatcher, injecting
from mq.bench.job import Finish, Job, Role, Start
from mq.bench.latency import summarise
from mq.bench.report import Phase, Report, Rereads, Schedule, Status, Throughput
from mq.bench.settings import Settings, Workload
from mq.bench.target import Target, open_target
from mq.bench.usage import Meter
from mq.bench.verification import Check, Checker
from mq.bench.worker_pool import WorkerPool

log = logging.getLogger("mq")

_STATUS_SECONDS = 1.0
_LEAD_SECONDS = 0.02
"""Time for the word to start to reach every worker."""

_SETTLE_SECONDS = 5.0
"""How long what was sent with `acks` of 0 or 1 may take to become readable."""

_SILENCE_SECONDS = 10.0


def run(settings: Settings, on_status: Callable[[Status], object] = lambda status: None) -> Report:
    """Run a benchmark. Its processes, topic and cluster are gone afterwards, however it ends.

    A send that fails raises its `mq.Error`. What the read-back finds is in the report's `check`.
    """
    with open_target(settings) as target, WorkerPool() as workers:
        return _Run(settings, target, workers, on_status).report()


class _StatusTicker:
    """Reports a phase's status once a second, and has `also` done each time."""

    def __init__(
        self,
        phase: Phase,
        on_status: Callable[[Status], object],
        also: Callable[[], None] = lambda: None,
    ) -> None:
        self._phase = phase
        self._on_status = on_status
        self._also = also
        self._messages = 0
        self._ticked_at = time.monotonic()

    def tick(self, fraction: float, messages: int) -> None:
        now = time.monotonic()
        if now - self._ticked_at >= _STATUS_SECONDS:
            rate = (messages - self._messages) / (now - self._ticked_at)
            self._messages, self._ticked_at = messages, now
            self._on_status(Status(self._phase, min(fraction, 1.0), rate))
            self._also()


class _Run:
    def __init__(
        self,
        settings: Settings,
        target: Target,
        workers: WorkerPool,
        on_status: Callable[[Status], object],
    ) -> None:
        self._settings = settings
        self._target = target
        self._workers = workers
        self._on_status = on_status
        self._rereading = settings.workload is Workload.CONSUME

    def report(self) -> Report:
        settings, target, workers = self._settings, self._target, self._workers
        self._start_workers("producer", settings.producers)
        if settings.workload in (Workload.CONSUME, Workload.IDLE):
            self._fill()
        if settings.has_consumers:
            self._start_workers("consumer", settings.consumers * settings.groups)

        watcher = ClusterWatcher(target) if target.replicas > 1 else None
        meter = Meter(workers.pids(), target.broker_pids, target.directory)

        def sample() -> None:
            meter.sample()
            # Asking for metadata would be most of what an idle cluster does.
            if watcher and settings.workload is not Workload.IDLE:
                watcher.sample()

        start = self._load(_StatusTicker(Phase.RUNNING, self._on_status, sample))
        usage = meter.finish()
        if watcher:
            watcher.sample()

        check = self._check()
        produced = consumed = None
        if settings.workload not in (Workload.CONSUME, Workload.IDLE):
            stored = check.stored - settings.warm_up_messages * settings.producers
            messages = min(stored, workers.messages("producer")) if settings.acks == 0 else None
            produced = self._throughput("producer", start, messages)
        if settings.has_consumers:
            consumed = self._throughput("consumer", start)
        timed = produced is not None and settings.acks != 0
        measured = workers.results("consumer") + (
            [] if self._rereading else workers.results("producer")
        )
        return Report(
            settings=settings,
            topic_config=settings.topic_config(),
            replicas=target.replicas,
            directory=str(target.directory) if target.directory else None,
            ready_seconds=target.ready_seconds,
            transports=tuple(sorted({name for each in measured for name in each.transports})),
            produced=produced,
            consumed=consumed,
            schedule=_schedule(settings, produced, consumed),
            rereads=self._rereads(check) if self._rereading else None,
            acknowledgement=summarise(o.latencies for o in workers.results("producer") if timed),
            end_to_end=summarise(result.latencies for result in workers.results("consumer")),
            upheaval=watcher.seen if watcher else None,
            usage=usage,
            check=check,
        )

    def _start_workers(self, role: Role, count: int) -> None:
        settings, target = self._settings, self._target
        self._workers.start(
            [
                Job(role, n, settings, target.servers, target.credentials, target.topic)
                for n in range(count)
            ]
        )

    def _fill(self) -> None:
        workers, ticker = self._workers, _StatusTicker(Phase.FILLING, self._on_status)
        total = self._settings.keep_bytes / self._settings.size_bytes
        workers.send(Start(time.monotonic()))
        workers.wait_until(
            lambda: workers.has_finished("producer"),
            lambda: ticker.tick(workers.messages("producer") / total, workers.messages("producer")),
        )
        self._settled_offsets()
        workers.stop()

    def _load(self, ticker: _StatusTicker) -> float:
        """The part that is measured. Returns when it began."""
        settings, workers = self._settings, self._workers
        start = time.monotonic() + _LEAD_SECONDS

        def tick() -> None:
            messages = workers.messages("consumer" if self._rereading else "producer")
            ticker.tick((time.monotonic() - start) / settings.duration_seconds, messages)

        workers.send(Start(start))
        with injecting(settings, self._target) as fault_is_over:
            workers.wait_until(lambda: workers.has_finished("producer"), tick)
            if settings.workload is Workload.IDLE:
                workers.wait_until(
                    lambda: time.monotonic() > start + settings.duration_seconds, tick
                )
            elif settings.has_consumers and not self._rereading:
                workers.send(Finish([offsets.stop for offsets in self._settled_offsets()]))
            workers.wait_until(lambda: workers.has_finished("consumer"), tick)
            if settings.fault and not fault_is_over():
                log.warning("The load ended before the fault did. Ask for a longer --duration.")
        return start

    def _sent(self) -> list[int]:
        warm_up = self._settings.warm_up_messages
        return [result.messages + warm_up for result in self._workers.results("producer")]

    def _settled_offsets(self) -> list[range]:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            held = self._target.offsets()
            if sum(each.stop for each in held) >= sum(self._sent()) or time.monotonic() > deadline:
                return held
            time.sleep(0.02)

    def _check(self) -> Check:
        settings, target = self._settings, self._target
        self._workers.stop()
        if not settings.read_back:
            ends = [range(each.stop, each.stop) for each in self._settled_offsets()]
            return Checker(settings, self._sent(), ends).finish()
        # Nothing more is written, so retention can stop: it would delete what is being read.
        target.admin.alter_topic(target.topic, {"retention.bytes": -1, "retention.ms": -1})
        kept = self._settled_offsets()
        total = sum(map(len, kept))
        checker = Checker(settings, self._sent(), kept)
        ticker = _StatusTicker(Phase.CHECKING, self._on_status)
        with Consumer(
            target.servers, target.topic, on_data_loss="raise", credentials=target.credentials
        ) as consumer:
            while checker.read < total and (records := consumer.poll(_SILENCE_SECONDS)):
                checker.add(records)
                ticker.tick(checker.read / total, checker.read)
        return checker.finish()

    def _throughput(self, role: Role, start: float, messages: int | None = None) -> Throughput:
        finished_at = max(result.finished_at for result in self._workers.results(role))
        count = self._workers.messages(role) if messages is None else messages
        return Throughput.of(count, finished_at - start, self._settings.size_bytes)

    def _rereads(self, check: Check) -> Rereads:
        partitions = self._target.admin.describe_topic(self._target.topic).partitions
        stored_bytes = sum(partition.size_bytes or 0 for partition in partitions)
        return Rereads(stored_bytes, round(self._workers.messages("consumer") / check.stored, 2))


def _schedule(
    settings: Settings, produced: Throughput | None, consumed: Throughput | None
) -> Schedule | None:
    if not (settings.rate and settings.messages_per_producer and produced):
        return None
    messages = settings.messages_per_producer * settings.producers
    seconds = max(produced.seconds, consumed.seconds if consumed else 0.0)
    return Schedule(messages, settings.held(produced.messages, seconds))
