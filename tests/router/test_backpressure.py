"""Whoever is slow, a node's memory stays bounded and everybody else is served."""

import os

import psutil
import pytest

import mq
from mq.protocol.errors import Busy
from mq.protocol.wire import Kind
from mq.testing import Cluster
from tests.faults.observing import paused
from tests.records.batches import build_batch
from tests.wire_client import WireClient

MIB = 1 << 20


@pytest.fixture(scope="module")
def node():
    with Cluster(shards=2) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("wide", partitions=2, config={"max.message.bytes": "16MiB"})
        yield cluster


def resident_bytes(cluster):
    return sum(psutil.Process(pid).memory_info().rss for pid in cluster.pids(1))


def test_the_largest_record_passes_through_rings_smaller_than_itself(node):
    value = os.urandom(16 * MIB)
    with mq.Producer(node.servers) as producer:
        offset = producer.send("wide", value, partition=1).result().offset
    with mq.Consumer(node.servers, "wide", partitions=[1], start=offset) as consumer:
        assert next(consumer).value == value


def test_a_client_that_asks_and_never_reads_holds_bounded_memory(node):
    with mq.Producer(node.servers) as producer:
        producer.send_many("wide", [bytes(100_000)] * 40, keys=[b"21"] * 40)
    with WireClient(node.address(1), rcvhwm=1, rcvbuf=1 << 16) as greedy:
        request = greedy.fetch_body("wide")
        before = resident_bytes(node)
        for _ in range(150):
            greedy.send(Kind.FETCH, 0, request)
        with mq.Consumer(node.servers, "wide", partitions=[0], until="end") as consumer:
            assert len(list(consumer)) == 40
        growth = resident_bytes(node) - before
        replies = [type(greedy.receive()) for _ in range(150)]
    assert Busy in replies
    assert growth < 200 * MIB, "of 600 MB asked for"


def test_a_stalled_shard_turns_requests_away_and_holds_up_no_other(node):
    shard = node.processes(1)["shard-0"]
    with WireClient(node.address(1)) as flood, mq.Producer(node.servers) as producer:
        request = flood.produce_body("wide", build_batch([bytes(MIB)]))
        with paused(shard):
            for _ in range(40):
                flood.send(Kind.PRODUCE, 0, request)
            assert isinstance(flood.receive(), Busy)
            assert producer.send("wide", b"other shard", partition=1).result().partition == 1
