"""Runs a driver against a broker, and checks its count against the broker's own."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from mq.bench.usage import Meter
from perf.broker import Broker
from perf.cell import Cell, Driver, Failed
from perf.drivers.protocol import Account, Order
from perf.peers.tuning import CONFLUENT_INGEST
from perf.process import Program, python_program
from perf.results import Measurement
from perf.threads import ThreadMeter
from perf.warm_up import Slice, warm_up

_LEAD_IN_SECONDS = 1.0
"""Unmeasured, for connections to be made and a frozen Kafka's timers to catch up."""

_SAMPLE_SECONDS = 1.0
_SETTLE_SECONDS = 1.0
_PYTHON_DRIVERS = {
    Driver.CONFLUENT: ("confluent",),
    Driver.LIGHT_KAFKA: ("light", "kafka"),
    Driver.LIGHT_NATIVE: ("light", "native"),
    Driver.WAITING: ("waiting",),
    Driver.ONE_BY_ONE: ("one_by_one",),
    Driver.REPLAY: ("replay",),
    Driver.DIRECT_WRITES: ("direct_writes",),
}


def python_driver(driver: Driver, broker: Broker) -> Program:
    module, *arguments = _PYTHON_DRIVERS[driver]
    command = python_program(f"perf.drivers.{module}", *arguments)
    return Program(driver, command, broker.folder / "driver.log", talks=True)


@contextmanager
def ordered(driver: Program, order: Order) -> Iterator[None]:
    driver.tell(msgspec.json.encode(order))
    driver.hear()
    yield
    driver.tell(b"")
    driver.hear()


def drive(driver: Program, order: Order, cell: Cell, broker: Broker, is_cold: bool) -> Measurement:
    """`is_cold` says that the broker or the driver is a JVM which has not done this work yet."""
    broker.create(order.topic, order.load)
    load = (_Reading if cell.driver is Driver.JAVA_CONSUMER else _Sending)(driver, order, broker)
    pids = {driver.name: driver.pid, **broker.pids()}

    def work(seconds: float) -> Slice:
        threads = ThreadMeter(pids)
        account = load.run(seconds)
        threads.stop(account.seconds)
        return Slice(account.messages / account.seconds, threads.compiling_percent())

    with ordered(driver, order):
        warmed = warm_up(work, cell.warm_up_seconds) if is_cold else None
        load.get_ready(is_cold)
        os.sync()
        meter = Meter({driver.name: driver.pid}, broker.pids, broker.folder)
        threads = ThreadMeter(pids)
        account = load.run(cell.load.duration_seconds, meter)
        threads.stop(account.seconds)
        usage = threads.refined(meter.finish())
    load.check()
    return Measurement(
        messages=account.messages,
        seconds=account.seconds,
        path=account.path,
        usage=usage,
        busiest_thread_percent=threads.busiest_percent(),
        compiling_percent=threads.compiling_percent(),
        warm_up=warmed,
    )


def rest(order: Order, broker: Broker) -> Measurement:
    """A broker with one topic and no clients."""
    broker.create(order.topic, order.load)
    time.sleep(min(_SETTLE_SECONDS, seconds := order.load.duration_seconds))
    meter, threads = Meter({}, broker.pids, None), ThreadMeter(broker.pids())
    time.sleep(seconds)
    threads.stop(seconds)
    return Measurement(messages=0, seconds=seconds, path="", usage=threads.refined(meter.finish()))


class _Sending:
    def __init__(self, driver: Program, order: Order, broker: Broker) -> None:
        self._driver, self._topic, self._broker = driver, order.topic, broker
        self._lead_in_seconds = min(_LEAD_IN_SECONDS, order.load.duration_seconds / 2)
        self._acknowledged = 0

    def run(self, seconds: float, meter: Meter | None = None) -> Account:
        account = _ask(self._driver, seconds, meter)
        self._acknowledged += account.messages
        return account

    def get_ready(self, after_warm_up: bool) -> None:
        if after_warm_up:
            self._broker.empty(self._topic)
        self.run(self._lead_in_seconds)

    def check(self) -> None:
        _check_stored(self._broker, self._topic, self._acknowledged)


class _Reading:
    """Whole passes over a backlog, which is dropped from the page cache before each."""

    def __init__(self, driver: Program, order: Order, broker: Broker) -> None:
        # It alone needs confluent-kafka.
        from perf.drivers.confluent import fill

        self._driver, self._broker = driver, broker
        self._stored = fill(replace(order, tuning=CONFLUENT_INGEST))
        self._counts: set[int] = set()
        _check_stored(broker, order.topic, self._stored)

    def run(self, seconds: float, meter: Meter | None = None) -> Account:
        passes: list[Account] = []
        while sum(each.seconds for each in passes) < seconds:
            self._broker.drop_from_cache()
            passes.append(_ask(self._driver, seconds, meter))
        self._counts.update(each.messages for each in passes)
        return Account(self._stored * len(passes), sum(each.seconds for each in passes))

    def get_ready(self, after_warm_up: bool) -> None:
        """The fill was the lead-in."""

    def check(self) -> None:
        if self._counts != {self._stored}:
            raise Failed(f"Passes over {self._stored:,} messages read {sorted(self._counts)}")


def _ask(driver: Program, seconds: float, meter: Meter | None) -> Account:
    driver.tell(str(seconds).encode())
    while meter and not driver.speaks_within(_SAMPLE_SECONDS):
        meter.sample()
    return msgspec.json.decode(driver.hear(), type=Account)


def _check_stored(broker: Broker, topic: str, acknowledged: int) -> None:
    if (stored := broker.stored(topic)) not in (acknowledged, None):
        raise Failed(f"{acknowledged:,} messages were acknowledged, but the broker has {stored:,}")
