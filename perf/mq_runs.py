"""mq as a broker of the harness, and the runs that are made of `mq bench`."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.request import ProxyHandler, build_opener

from msgspec.structs import replace

import mq
from mq import bench
from mq.bench import Settings
from mq.bench.target import pids_of
from mq.bench.usage import Meter
from mq.testing import Cluster
from perf.broker import Broker
from perf.cell import Cell, Failed
from perf.drivers.protocol import Order
from perf.driving import driver_with
from perf.results import Measurement

PAGE_CACHE = {"flush.messages": "-1"}
_SCRAPE_SECONDS = 1.0
_FILL_BURST = 1000


class Mq(Broker):
    """Each node has one shard, and default settings but for those of the spec.

    Its topics make Kafka's promise, the page cache, except in the variant `synced`.
    """

    def _start(self, cleanup: ExitStack) -> None:
        variant = self.spec.variant
        began = time.monotonic()
        self.cluster = Cluster(
            self.spec.nodes,
            config=dict(self.spec.config),
            kafka="listener" in (variant or ""),
            metrics=variant == "metrics",
            secure=variant == "curve",
            directory=self.folder,
        )
        self.servers = cleanup.enter_context(self.cluster).servers
        self.ready_seconds = time.monotonic() - began
        self.credentials = self.cluster.credentials
        self._admin = cleanup.enter_context(mq.Admin(self.servers, credentials=self.credentials))
        if variant == "metrics":
            cleanup.enter_context(_scraping(self.cluster.metrics_url(1)))

    def pids(self) -> dict[str, int]:
        return pids_of(self.cluster)

    def create(self, topic: str, load: Settings) -> None:
        config = self.with_promise(load).topic_config()
        self._admin.create_topic(topic, load.partitions, self.spec.nodes, config)

    def with_promise(self, load: Settings) -> Settings:
        is_synced = "synced" in (self.spec.variant or "")
        return load if is_synced else replace(load, config=PAGE_CACHE | load.config)

    def stored(self, topic: str) -> int:
        return sum(each.end_offset or 0 for each in self._admin.describe_topic(topic).partitions)


def run_bench(load: Settings, broker: Mq) -> Measurement:
    load = broker.with_promise(load)
    report = bench.run(replace(load, servers=broker.servers, credentials=broker.credentials))
    if report.check.problems:
        raise Failed(report.check.problems[0])
    flow = report.produced or report.consumed
    assert flow
    return Measurement(
        messages=flow.messages,
        # A message is done with once it has been read, if anybody reads.
        seconds=max(flow.seconds, report.consumed.seconds if report.consumed else 0.0),
        path="+".join(report.transports),
        usage=report.usage,
        held=report.schedule.held if report.schedule else None,
        latency=report.end_to_end,
    )


def run_beside_replay(order: Order, cell: Cell, broker: Mq) -> Measurement:
    """The node drops all but its hot tail from the page cache, so the replay reads the device."""
    _fill(order, broker)
    os.sync()
    with driver_with(order, cell, broker) as replay:
        measurement = run_bench(cell.load, broker)
        replay.check_running()
    return measurement


def run_restart(order: Order, broker: Mq) -> Measurement:
    """Fill a topic, kill the node at once, and time it until it has acknowledged another send."""
    meter, began = Meter({}, broker.pids, broker.folder), time.monotonic()
    messages = _fill(order, broker)
    seconds, usage = time.monotonic() - began, meter.finish()
    broker.cluster.kill(1)
    began = time.monotonic()
    broker.cluster.start(1)
    with mq.Producer(broker.servers, transport="tcp") as producer:
        offset = producer.send(order.topic, b"").result().offset
    ready_seconds = time.monotonic() - began
    if offset != messages:
        raise Failed(f"{messages:,} messages were acknowledged, but {offset:,} outlived the kill")
    return Measurement(
        messages=messages, seconds=seconds, path="tcp", usage=usage, ready_seconds=ready_seconds
    )


def _fill(order: Order, broker: Mq) -> int:
    """Store `keep_bytes` in a new topic that deletes nothing, and return the count."""
    broker.create(order.topic, replace(order.load, workload=bench.Workload.CONSUME, rate=None))
    values = order.values()[:_FILL_BURST]
    bursts = order.load.keep_bytes // (len(values) * order.load.size_bytes)
    with mq.Producer(broker.servers, transport="tcp") as producer:
        for _ in range(bursts):
            producer.send_many(order.topic, values)
    return bursts * len(values)


@contextmanager
def _scraping(url: str) -> Iterator[None]:
    over = threading.Event()

    def scrape() -> None:
        while not over.wait(_SCRAPE_SECONDS):
            with build_opener(ProxyHandler({})).open(url, timeout=10) as page:
                page.read()

    with ThreadPoolExecutor(1) as thread:
        scraper = thread.submit(scrape)
        try:
            yield
        finally:
            over.set()
        scraper.result()
