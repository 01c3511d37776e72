"""Carries out steps one after another: starts brokers, measures, and cleans up after each."""

import os
import shutil
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import TYPE_CHECKING, Self
from unittest.mock import patch

from msgspec.structs import replace

from perf import bounds, requirement
from perf.broker import Broker, Device
from perf.cell import Cell, Driver, Failed, Feature, System
from perf.drivers.protocol import Order
from perf.driving import drive, python_driver, rest
from perf.mq_runs import Mq, run_bench, run_beside_replay
from perf.peers.install import java_program
from perf.peers.tuning import CLIENT_JVM
from perf.plan import Step, jvm_work
from perf.process import Program
from perf.results import Attempt, FeatureRun, Measurement, Run

if TYPE_CHECKING:
    from perf.peers.kafka import Kafka

_SPARE_SECONDS = 60
_SPARE_BYTES = 2 << 30
_CALLS_SHOWN = 6


class Session:
    """mq starts afresh for each run. One Kafka and one JVM of Java clients serve all their runs,
    and so stay warm. Leaving the `with` block ends them, and removes their data."""

    def __init__(
        self,
        directory: Path,
        on_attempt: Callable[[Attempt], object],
        on_start: Callable[[Broker], object],
    ) -> None:
        # The user's key is for no cluster that is started here.
        os.environ.pop("MQ_CREDENTIALS", None)
        self._directory = directory
        self._on_attempt = on_attempt
        self._on_start = on_start
        self._topics = (f"perf{number}" for number in count())
        self._jvms = ExitStack()
        self._kafka: Kafka | None = None
        self._java_clients: Program | None = None
        self._warm: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_jvms()

    def expected_seconds(self, step: Step) -> float:
        return step.expected_seconds(self._is_cold(step.cell))

    def run(self, step: Step, sitting: int) -> Run:
        """Whatever goes wrong, a hang included, is this run's outcome and no more."""
        began = datetime.now(UTC).replace(microsecond=0)
        outcome: Measurement | str
        try:
            with time_limit(self.expected_seconds(step) * 1.5 + _SPARE_SECONDS):
                outcome = self._measure(step.cell)
            self._warm |= jvm_work(step.cell) if step.cell.warm_up_seconds else set()
        except Exception as error:
            outcome = _reason(error)
            if jvm_work(step.cell):
                self._end_jvms()
        return Run(step.cell, step.round, began, outcome, sitting)

    def run_feature(
        self, feature: Feature, seconds: float, limit: float, sitting: int
    ) -> FeatureRun:
        """As `run`. The clients talk over TCP, as they would from other machines."""
        began = datetime.now(UTC).replace(microsecond=0)
        os.sync()
        try:
            _check_room(self._directory, 2 * _SPARE_BYTES)
            with (
                ExitStack() as cleanup,
                patch.dict(os.environ, MQ_TRANSPORT="tcp"),
                time_limit(limit * 1.5 + _SPARE_SECONDS),
            ):
                return FeatureRun(began, tuple(feature(self._folder(cleanup), seconds)), sitting)
        except Exception as error:
            return FeatureRun(began, _reason(error), sitting)

    def _is_cold(self, cell: Cell) -> bool:
        return bool(cell.warm_up_seconds) and not jvm_work(cell) <= self._warm

    def _measure(self, cell: Cell) -> Measurement:
        _check_room(self._directory, cell.allowance_bytes)
        # What the run before wrote and deleted is no burden on this one.
        os.sync()
        topic = next(self._topics)
        with self._broker(cell, topic) as broker:
            self._on_start(broker)
            is_bench = cell.driver in (Driver.BENCH, Driver.REPLAY)
            load = (bounds.for_bench if is_bench else bounds.for_driver)(
                cell.load, cell.allowance_bytes
            )
            order = Order(
                broker.servers, topic, load, cell.tuning, cell.waiting, cell.batch_records
            )
            return self._load(order, cell, broker)

    def _load(self, order: Order, cell: Cell, broker: Broker) -> Measurement:
        match cell.driver:
            case Driver.NONE:
                return rest(order, broker)
            case Driver.BENCH:
                return run_bench(order)
            case Driver.SEARCH:
                settings = replace(cell.load, servers=order.servers)
                return requirement.check(settings, cell.allowance_bytes, self._on_attempt)
            case Driver.REPLAY:
                return run_beside_replay(order, broker)
        if cell.driver.is_java:
            return drive(self._java(), order, cell, broker, self._is_cold(cell))
        with python_driver(cell.driver, broker) as driver:
            return drive(driver, order, cell, broker, self._is_cold(cell))

    @contextmanager
    def _broker(self, cell: Cell, topic: str) -> Iterator[Broker]:
        if cell.system is System.KAFKA:
            # Only Kafka needs confluent-kafka.
            from perf.peers.kafka import Kafka

            self._kafka = self._kafka or Kafka(self._folder(self._jvms), self._jvms)
            self._kafka.thaw()
            yield self._kafka
            self._kafka.delete(topic)
            self._kafka.freeze()
        else:
            with ExitStack() as cleanup:
                folder = self._folder(cleanup)
                yield Mq(cell, folder, cleanup) if cell.system is System.MQ else Device(folder)

    def _java(self) -> Program:
        if not self._java_clients:
            command = [*java_program(*CLIENT_JVM), "KafkaClients"]
            log = self._folder(self._jvms) / "clients.log"
            program = Program("Java client", command, log, talks=True)
            self._java_clients = self._jvms.enter_context(program)
        return self._java_clients

    def _end_jvms(self) -> None:
        self._kafka = self._java_clients = None
        self._warm.clear()
        self._jvms.close()

    def _folder(self, cleanup: ExitStack) -> Path:
        return Path(cleanup.enter_context(TemporaryDirectory("", "mq-perf-", self._directory)))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"


def _check_room(directory: Path, data_bytes: int) -> None:
    needed, free = data_bytes + _SPARE_BYTES, shutil.disk_usage(directory).free
    if free < needed:
        raise Failed(f"It can take {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB are free")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def expire(_: int, frame: FrameType | None) -> None:
        calls = " > ".join(call.name for call in traceback.extract_stack(frame, _CALLS_SHOWN))
        raise Failed(f"It had not ended after {seconds:.0f} s, and was in {calls}")

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
