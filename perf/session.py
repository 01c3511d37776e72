"""Carries out steps one after another: starts brokers, measures, and cleans up after each."""

import os
import shutil
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Self
from unittest.mock import patch

from msgspec.structs import replace

from mq.bench.usage import Meter
from perf.backlog import read_backlog
from perf.broker import Broker
from perf.cell import BrokerSpec, Cell, Driver, Failed, Feature, System
from perf.drivers.protocol import Order
from perf.driving import drive, drive_java_tool
from perf.mq_runs import Mq, run_bench, run_beside_replay, run_restart
from perf.peers.bare import Bare
from perf.peers.nats import Nats
from perf.plan import Step
from perf.results import FeatureRun, Measurement, Results, Run

_TMPFS = Path("/dev/shm")
_SPARE_SECONDS = 40
_FEATURE_SPARE_SECONDS = 180
_CALLS_SHOWN = 6


class Session:
    """Leaving the `with` block ends every broker, and removes its data."""

    def __init__(self, directory: Path) -> None:
        # The user's key is for no cluster that is started here.
        os.environ.pop("MQ_CREDENTIALS", None)
        self._directory = directory
        self._frozen: dict[BrokerSpec, tuple[Broker, ExitStack]] = {}
        """The brokers that serve many runs. Between those they are stopped, and cost no CPU."""
        self._topics = (f"perf{number}" for number in count())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _broker, cleanup in self._frozen.values():
            cleanup.close()

    def expected_seconds(self, step: Step) -> float:
        return step.expected_seconds(cold=step.cell.broker not in self._frozen)

    def run(self, step: Step, earlier: Results) -> Run:
        """Whatever goes wrong, a hang included, is this run's outcome and no more."""
        began = datetime.now(UTC).replace(microsecond=0)
        outcome: Measurement | str
        try:
            step = replace(step, cell=_with_rate(step.cell, earlier))
            with time_limit(self.expected_seconds(step) * 1.5 + _SPARE_SECONDS):
                outcome = self._measure(step)
        except Exception as error:
            outcome = _reason(error)
        return Run(step.cell, step.round, began, outcome, earlier.sitting)

    def run_feature(self, feature: Feature, seconds: float, sitting: int) -> FeatureRun:
        """As `run`. The clients talk over TCP, as they would from other machines."""
        began = datetime.now(UTC).replace(microsecond=0)
        os.sync()
        try:
            with (
                TemporaryDirectory(prefix="mq-perf-", dir=self._directory) as folder,
                patch.dict(os.environ, MQ_TRANSPORT="tcp"),
                time_limit(seconds * 1.5 + _FEATURE_SPARE_SECONDS),
            ):
                return FeatureRun(began, tuple(feature(Path(folder), seconds)), sitting)
        except Exception as error:
            return FeatureRun(began, _reason(error), sitting)

    def _measure(self, step: Step) -> Measurement:
        cell, topic = step.cell, next(self._topics)
        parent = _TMPFS if cell.broker.in_memory else self._directory
        _check_room(cell, parent)
        # What the run before wrote and deleted is no burden on this one.
        os.sync()
        with ExitStack() as cleanup:
            warm = step.shares_broker and cell.broker in self._frozen
            if warm:
                broker, kept = self._frozen.pop(cell.broker)
                cleanup.push(kept)
                _signal(broker, signal.SIGCONT)
            else:
                broker = _start(cell.broker, parent, cleanup)
            print("pids:", broker.pids(), flush=True)
            warm_up_seconds = step.warm_up_seconds(cold=not warm)
            order = Order(
                broker.servers,
                topic,
                cell.load,
                cell.tuning,
                cell.waiting,
                warm_up_seconds,
                cell.batch_records,
            )
            measurement = _load(order, cell, broker)
            if step.shares_broker:
                broker.delete(topic)
                _signal(broker, signal.SIGSTOP)
                self._frozen[cell.broker] = broker, cleanup.pop_all()
        return measurement


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"


def _start(spec: BrokerSpec, parent: Path, cleanup: ExitStack) -> Broker:
    folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="mq-perf-", dir=parent)))
    match spec.system:
        case System.MQ if "listener" in (spec.variant or ""):
            # Only this and Kafka need confluent-kafka.
            from perf.listener import Listener

            return Listener(spec, folder, cleanup)
        case System.MQ:
            return Mq(spec, folder, cleanup)
        case System.NATS:
            return Nats(spec, folder, cleanup)
        case System.BARE:
            return Bare(spec, folder, cleanup)
        case System.KAFKA:
            from perf.peers.kafka import Kafka

            return Kafka(spec, folder, cleanup)


def _signal(broker: Broker, number: signal.Signals) -> None:
    for pid in broker.pids().values():
        os.kill(pid, number)


def _load(order: Order, cell: Cell, broker: Broker) -> Measurement:
    match cell.driver, broker:
        case Driver.NONE, _:
            usage, ready = Meter({}, broker.pids, None).finish(), broker.ready_seconds
            return Measurement(messages=0, seconds=ready, path="", usage=usage, ready_seconds=ready)
        case Driver.BENCH, Mq() as node:
            return run_bench(cell.load, node)
        case Driver.REPLAY, Mq() as node:
            return run_beside_replay(order, cell, node)
        case Driver.RESTART, Mq() as node:
            return run_restart(order, node)
    broker.create(order.topic, cell.load)
    if cell.reads_backlog:
        return read_backlog(order, cell, broker)
    if cell.driver is Driver.JAVA_TOOL:
        return drive_java_tool(order, broker)
    return drive(order, cell, broker)


def _with_rate(cell: Cell, earlier: Results) -> Cell:
    if not cell.share or cell.load.rate:
        return cell
    peaks = [figure.median for name in cell.share.of if (figure := earlier.rate(name))]
    if not peaks:
        raise Failed(f"Its rate follows from {' and '.join(cell.share.of)}, which have no figure")
    return replace(cell, load=replace(cell.load, rate=round(max(peaks) * cell.share.fraction, -2)))


def _check_room(cell: Cell, parent: Path) -> None:
    needed, free = cell.load.disk_bytes() * cell.broker.nodes, shutil.disk_usage(parent).free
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
