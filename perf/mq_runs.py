"""mq as a broker of the harness, and the runs that are made of `mq bench`."""

from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import replace

import mq
from mq import bench
from mq.bench import Report, Settings, Workload
from mq.bench.target import pids_of
from mq.testing import Cluster
from perf.broker import Broker
from perf.cell import Cell, Driver, Failed
from perf.drivers.protocol import Order
from perf.driving import python_driver
from perf.results import Measurement

BACKLOG_BYTES = 1 << 30
_FILL_BURST = 1000


class Mq(Broker):
    """Each node has one shard and default settings. It has a Kafka listener only if one is used."""

    def __init__(self, cell: Cell, folder: Path, cleanup: ExitStack) -> None:
        has_listener = cell.driver.speaks_kafka
        cluster = Cluster(cell.nodes, kafka=has_listener, directory=folder)
        self._cluster = cleanup.enter_context(cluster)
        self._admin = cleanup.enter_context(mq.Admin(cluster.servers))
        self.folder = folder
        self.servers = cluster.kafka_servers if has_listener else cluster.servers

    def pids(self) -> dict[str, int]:
        return pids_of(self._cluster)

    def create(self, topic: str, load: Settings) -> None:
        self._admin.create_topic(topic, load.partitions, config=load.topic_config())

    def stored(self, topic: str) -> int:
        return sum(each.end_offset or 0 for each in self._admin.describe_topic(topic).partitions)


def run_bench(order: Order) -> Measurement:
    report = bench.run(replace(order.load, servers=order.servers))
    if report.check.problems:
        raise Failed(report.check.problems[0])
    return measurement_of(report)


def measurement_of(report: Report) -> Measurement:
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


def run_beside_replay(order: Order, broker: Broker) -> Measurement:
    """A node keeps no old data in the page cache, so every pass of the replay reads the device."""
    backlog = Settings(workload=Workload.CONSUME, keep_bytes=BACKLOG_BYTES)
    broker.create(order.topic, backlog)
    values = order.values()[:_FILL_BURST]
    with mq.Producer(order.servers, transport="tcp") as producer:
        for _ in range(BACKLOG_BYTES // (len(values) * order.load.size_bytes)):
            producer.send_many(order.topic, values)
    broker.drop_from_cache()
    with python_driver(Driver.REPLAY, broker) as replay:
        replay.tell(msgspec.json.encode(order))
        measurement = run_bench(order)
        replay.check_running()
    return measurement
