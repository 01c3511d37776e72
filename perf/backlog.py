"""Runs in which a Kafka client reads a stored backlog from start to end, again and again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from mq.bench.usage import Meter, ProcessUsage
from perf.broker import Broker
from perf.cell import Cell, Driver, Failed
from perf.drivers.protocol import Account, Order
from perf.peers.compilers import Compilers
from perf.peers.install import java_program
from perf.peers.tuning import CLIENT_JVM, CONFLUENT_INGEST
from perf.process import Program, python_program
from perf.results import Measurement

_TOOL_COLUMNS = 10
_MESSAGES_COLUMN, _FETCH_MS_COLUMN = 4, 7


class _Reader(NamedTuple):
    program: Program
    read_through: Callable[[], Account]


def read_backlog(order: Order, cell: Cell, broker: Broker) -> Measurement:
    """The time is that of the passes alone, without joining their groups or emptying the cache."""
    # It alone needs confluent-kafka.
    from perf.drivers.confluent import fill

    stored = fill(replace(order, tuning=CONFLUENT_INGEST))
    if stored != broker.stored(order.topic):
        raise Failed(f"{stored:,} messages were sent, and not all of them are stored")
    os.sync()
    start = _java_tool if cell.driver is Driver.JAVA_TOOL else _confluent
    with start(order, stored, broker) as (program, read_through):

        def one_pass() -> float:
            if cell.from_disk:
                _drop_from_cache(broker)
            account = read_through()
            if account.messages != stored:
                raise Failed(f"{account.messages:,} of {stored:,} messages were read")
            return account.seconds

        warm = time.monotonic() + order.warm_up_seconds
        while time.monotonic() < warm:
            one_pass()
        meter = Meter({program.name: program.pid}, broker.pids, broker.folder)
        compilers = Compilers([program.pid, *broker.pids().values()])
        began = time.monotonic()
        passes: list[float] = []
        while sum(passes) < order.load.duration_seconds:
            passes.append(one_pass())
            meter.sample()
        usage, compiling_percent = meter.finish(), compilers.percent()
    stretch = (time.monotonic() - began) / sum(passes)
    return Measurement(
        messages=stored * len(passes),
        seconds=sum(passes),
        path="tcp",
        # So that all the CPU spent is charged to the messages.
        usage=replace(
            usage, clients=_scaled(usage.clients, stretch), brokers=_scaled(usage.brokers, stretch)
        ),
        compiling_percent=compiling_percent,
    )


@contextmanager
def _confluent(order: Order, stored: int, broker: Broker) -> Iterator[_Reader]:
    command = python_program("perf.drivers.confluent_backlog")
    with Program(Driver.CONFLUENT, command, broker.folder / "driver.log", talks=True) as driver:

        def read_through() -> Account:
            driver.tell(str(stored).encode())
            return msgspec.json.decode(driver.hear(), type=Account)

        driver.tell(msgspec.json.encode(order))
        yield _Reader(driver, read_through)


@contextmanager
def _java_tool(order: Order, stored: int, broker: Broker) -> Iterator[_Reader]:
    arguments = ["--bootstrap-server", order.servers, "--topic", order.topic, "--hide-header"]
    arguments += ["--num-records", str(stored)]
    for name, value in order.tuning.items():
        is_flag = name.startswith("--")
        arguments += [name, value] if is_flag else ["--command-property", f"{name}={value}"]
    groups = (f"{order.topic}-{number}" for number in count())
    command = [*java_program(*CLIENT_JVM), "KafkaBacklog"]
    with Program(Driver.JAVA_TOOL, command, broker.folder / "driver.log", talks=True) as tool:

        def read_through() -> Account:
            tool.tell(" ".join([*arguments, "--group", next(groups)]).encode())
            said = tool.hear().decode()
            if len(columns := said.split(", ")) != _TOOL_COLUMNS:
                raise tool.failure(f"said {said.strip()!r}")
            return Account(0, int(columns[_MESSAGES_COLUMN]), int(columns[_FETCH_MS_COLUMN]) / 1000)

        yield _Reader(tool, read_through)


def _drop_from_cache(broker: Broker) -> None:
    for path in broker.folder.glob("node-*/**/*.log"):
        with path.open("rb") as segment:
            os.posix_fadvise(segment.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _scaled(processes: tuple[ProcessUsage, ...], factor: float) -> tuple[ProcessUsage, ...]:
    return tuple(replace(p, cpu_percent=round(p.cpu_percent * factor, 1)) for p in processes)
