"""Runs a driver against a broker, and checks its count against the broker's own."""

import base64
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from mq.bench.latency import LatencyCounts, summarise
from mq.bench.usage import Meter
from perf.broker import Broker
from perf.cell import Cell, Driver, Failed
from perf.drivers.protocol import Account, Order
from perf.peers.compilers import Compilers
from perf.peers.install import java_program
from perf.peers.tuning import CLIENT_JVM
from perf.process import Program, python_program
from perf.results import Measurement

_SAMPLE_SECONDS = 1.0
_PYTHON_DRIVERS = {
    Driver.CONFLUENT: "confluent",
    Driver.WAITING: "waiting",
    Driver.LIGHT_KAFKA: "light kafka",
    Driver.LIGHT_NATIVE: "light native",
    Driver.ONE_BY_ONE: "one_by_one",
    Driver.BARE: "bare",
    Driver.REPLAY: "replay",
}


@contextmanager
def driver_with(order: Order, cell: Cell, broker: Broker) -> Iterator[Program]:
    if cell.driver is Driver.JAVA:
        command = [*java_program(*CLIENT_JVM), "KafkaWaiting" if cell.waiting else "KafkaTimed"]
    elif cell.driver is Driver.JNATS:
        command = [*java_program(*CLIENT_JVM), "NatsIngest"]
    else:
        command = python_program(*f"perf.drivers.{_PYTHON_DRIVERS[cell.driver]}".split())
    with Program(cell.driver, command, broker.folder / "driver.log", talks=True) as driver:
        driver.tell(msgspec.json.encode(order))
        yield driver


def drive(order: Order, cell: Cell, broker: Broker) -> Measurement:
    with driver_with(order, cell, broker) as driver:
        driver.hear()
        meter, compilers = _begin(order, driver, broker)
        driver.tell(b"go")
        while not driver.speaks_within(_SAMPLE_SECONDS):
            meter.sample()
        usage, compiling_percent = meter.finish(), compilers.percent()
        account = msgspec.json.decode(driver.hear(), type=Account)
    sent, stored = account.warm_up_messages + account.messages, broker.stored(order.topic)
    if sent != stored:
        raise Failed(f"{sent:,} messages were acknowledged, but the broker has {stored:,}")
    ages = LatencyCounts()
    ages.add_counts(account.ages)
    return Measurement(
        messages=account.messages,
        seconds=account.seconds,
        path=account.path,
        usage=usage,
        compiling_percent=compiling_percent,
        held=cell.load.held(account.messages, account.seconds) if cell.load.rate else None,
        latency=summarise([ages.encode()]),
    )


def drive_java_tool(order: Order, broker: Broker) -> Measurement:
    """kafka-producer-perf-test sends a count and not for a time, so it is cut off.

    The figure is how far the end offsets moved, which with acks=all is what was acknowledged.
    """
    # Without a file of values the tool makes up each one, byte by byte, and that is its limit.
    payloads = broker.folder / "payloads.txt"
    size = order.load.size_bytes
    payloads.write_bytes(b"\n".join(base64.b64encode(value)[:size] for value in order.values()))
    command = [*java_program(*CLIENT_JVM), "org.apache.kafka.tools.ProducerPerformance"]
    command += ["--bootstrap-server", order.servers, "--topic", order.topic, "--throughput", "-1"]
    command += ["--num-records", "2000000000", "--payload-file", str(payloads)]
    command += ["--command-property", *map("=".join, order.tuning.items())]
    with Program(Driver.JAVA_TOOL, command, broker.folder / "driver.log") as tool:
        while not broker.stored(order.topic):
            tool.check_running()
            time.sleep(0.2)
        time.sleep(order.warm_up_seconds)
        os.kill(tool.pid, signal.SIGSTOP)
        meter, compilers = _begin(order, tool, broker)
        before, began = broker.stored(order.topic), time.monotonic()
        os.kill(tool.pid, signal.SIGCONT)
        while (left := began + order.load.duration_seconds - time.monotonic()) > 0:
            time.sleep(min(left, _SAMPLE_SECONDS))
            meter.sample()
        after, seconds = broker.stored(order.topic), time.monotonic() - began
        usage, compiling_percent = meter.finish(), compilers.percent()
        tool.check_running()
    said = tool.log.read_text()
    claimed = sum(map(int, re.findall(r"^(\d+) records sent", said, re.MULTILINE)))
    if "Exception" in said or claimed > broker.stored(order.topic):
        raise tool.failure("had errors, or counted more than the broker has")
    return Measurement(
        messages=after - before,
        seconds=seconds,
        path="tcp",
        usage=usage,
        compiling_percent=compiling_percent,
    )


def _begin(order: Order, driver: Program, broker: Broker) -> tuple[Meter, Compilers]:
    """Clear the warm-up away, and start measuring."""
    broker.empty(order.topic)
    os.sync()
    meter = Meter({driver.name: driver.pid}, broker.pids, broker.folder)
    return meter, Compilers([driver.pid, *broker.pids().values()])
