"""Clients on the node's machine: which path they take, and what holds when it changes."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import mq
from mq.client.net import shm
from mq.testing import Cluster
from tests.shard.shm.ring_client import rings_of
from tests.waiting import eventually


def numbered(start, end):
    return [number.to_bytes(4) * 250 for number in range(start, end)]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_named_transport_carries_everything(cluster, new_topic, transport):
    name = new_topic(config={"max.message.bytes": "16MiB"})
    values = [b"first", *numbered(0, 5000), os.urandom(15 << 20), b"last"]
    with mq.Producer(cluster.servers, transport=transport) as producer:
        assert producer.transports() == set()
        producer.send(name, values[0]).result()
        assert producer.transports() == {transport}
        producer.send_many(name, values[1:])
    with mq.Consumer(cluster.servers, name, until="end", transport=transport) as consumer:
        assert [record.value for record in consumer] == values
    assert producer.transports() == consumer.transports() == {transport}


def test_records_in_rings_do_not_pass_the_router(cluster, new_topic):
    name, router = new_topic(), cluster.processes(1)["router"]
    with (
        mq.Producer(cluster.servers, transport="shm") as producer,
        mq.Consumer(cluster.servers, name, transport="shm") as consumer,
    ):
        producer.send(name, b"before")
        next(consumer)
        os.kill(router, signal.SIGSTOP)
        try:
            producer.send(name, b"during").result()
            assert next(consumer).value == b"during"
        finally:
            os.kill(router, signal.SIGCONT)


def test_auto_takes_rings_only_while_it_is_busy_and_keeps_the_order(
    cluster, new_topic, monkeypatch
):
    name, shard = new_topic(), cluster.processes(1)["shard-0"]
    sent, received, before = [], [], rings_of(shard)

    def exchange(count):
        values = numbered(len(sent), len(sent) + count)
        sent.extend(values)
        for value in values:
            producer.send(name, value)
        while len(received) < len(sent):
            received.extend(record.value for record in consumer.poll())
        return producer.transports() | consumer.transports()

    monkeypatch.setattr(shm, "PERIOD_SECONDS", 0.5)
    with (
        mq.Producer(cluster.servers, transport="auto") as producer,
        mq.Consumer(cluster.servers, name, transport="auto") as consumer,
    ):
        for _ in range(2):
            eventually(lambda: rings_of(shard) <= before)
            eventually(lambda: exchange(10) == {"tcp"})
            eventually(lambda: exchange(5000) == {"shm"})
    assert received == sent


def test_each_record_is_stored_once_and_in_order_when_the_shard_dies():
    with Cluster(shards=2) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("t", 2, config={"flush.messages": 1})
        with (
            mq.Producer(cluster.servers, transport="shm") as producer,
            mq.Consumer(cluster.servers, "t", transport="shm") as consumer,
        ):
            values = numbered(0, 20_000)
            for number, value in enumerate(values):
                producer.send("t", value, partition=number % 2)
                if number == 2000:
                    producer.flush()
                    records = consumer.poll(30)
                elif number == 10_000:
                    os.kill(cluster.processes(1)["shard-0"], signal.SIGKILL)
            producer.flush()
            while len(records) < len(values):
                records += consumer.poll(30)
            assert producer.transports() == consumer.transports() == {"shm"}
    for partition in 0, 1:
        assert [r.value for r in records if r.partition == partition] == values[partition::2]


def test_a_forked_child_keeps_no_ring_alive_and_ends_none(cluster, new_topic, read):
    name, shard = new_topic(), cluster.processes(1)["shard-0"]
    code = f"""
        import mq, os, sys
        from tests.shard.shm.ring_client import rings_of
        producer = mq.Producer({cluster.servers!r}, transport="shm")
        producer.send({name!r}, "before").result()
        rings = rings_of(os.getpid())
        if os.fork() == 0:
            producer.close()
            sys.exit()
        os.wait()
        producer.send({name!r}, bytes(900_000)).result()
        assert rings == rings_of(os.getpid())
        if child := os.fork():
            print(child, flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], **pipes) as parent:
        child = int(parent.stdout.readline())
        assert ring_bytes_held_by(child) > 900_000
        parent.kill()
        eventually(lambda: not rings_of(shard) & rings_of(child))
        assert ring_bytes_held_by(child) == 0
    assert len(read(name)) == 2


def ring_bytes_held_by(pid):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if "mq-ring" in os.readlink(link)]
    return sum(link.stat().st_blocks * 512 for link in links)


def test_a_closed_client_keeps_no_ring(cluster, new_topic):
    before = rings_of(os.getpid())
    with mq.Producer(cluster.servers, transport="shm") as producer:
        producer.send(new_topic(), b"v").result()
        assert len(rings_of(os.getpid()) - before) == 2
    assert rings_of(os.getpid()) <= before


def test_the_variable_names_the_transport_however_it_is_typed(cluster, new_topic, monkeypatch):
    monkeypatch.setenv("MQ_TRANSPORT", " SHM ")
    with mq.Producer(cluster.servers, acks=0) as producer:
        producer.send(new_topic(), b"v")
    assert producer.transports() == {"shm"}
