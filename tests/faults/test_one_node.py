"""One node, harmed while clients use it."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import mq
from mq.testing import Cluster
from tests.faults.load import Load
from tests.faults.observing import create, flip_a_bit, segment_files, values
from tests.node.observing import is_gone
from tests.waiting import eventually


def test_sigkill_of_the_router_a_shard_or_the_node_loses_nothing_and_leaves_nothing():
    with Cluster(shards=2) as cluster:
        topic = create(cluster, partitions=4, config={"segment.bytes": "64KiB"})
        pids = set()
        with Load(cluster.servers, topic, pause=0.001) as load:
            for role in ("router", "shard-1"):
                load.flows()
                processes = cluster.processes(1)
                pids.update(processes.values())
                os.kill(processes[role], signal.SIGKILL)
                eventually(lambda old=processes: is_gone(old["shard-0"]))
            load.flows()
            pids.update(cluster.pids(1))
            maps = Path(f"/proc/{cluster.processes(1)['router']}/maps").read_text().splitlines()
            cluster.kill(1)
            cluster.start(1)
            load.flows()
        assert all(map(is_gone, pids))
    rings = [line for line in maps if "/dev/shm/" in line]
    assert rings
    assert all(line.endswith("(deleted)") for line in rings)


def test_a_restart_with_another_shard_count_moves_no_file():
    with Cluster(shards=1) as cluster:
        topic = create(cluster, partitions=5)
        with Load(cluster.servers, topic) as load:
            load.flows()
            files = segment_files(cluster, 1)
            assert cluster.stop(1) == 0
            cluster.start(1, config={"shards": 3})
            load.flows()
        assert segment_files(cluster, 1) == files


def test_a_torn_tail_is_cut_off_but_damage_before_it_is_named_and_kept():
    with Cluster() as cluster:
        topic = create(cluster)
        with mq.Producer(cluster.servers) as producer:
            for value in (b"first" * 20, b"second"):
                producer.send(topic, value).result()
        cluster.stop(1)
        (segment,) = segment_files(cluster, 1)
        whole = segment.read_bytes()
        segment.write_bytes(whole + whole[:70])
        cluster.start(1)
        assert values(cluster, topic) == [b"first" * 20, b"second"]

        flip_a_bit(segment, 100)
        with pytest.raises(mq.CorruptRecord, match=rf"{segment.name}.*offset 0|offset 0.*\.log"):
            values(cluster, topic)
        assert segment.stat().st_size == len(whole)
        with mq.Consumer(cluster.servers, topic, start=1) as consumer:
            assert next(consumer).value == b"second"


def test_a_partition_whose_folder_is_gone_is_reported_as_possible_loss():
    with Cluster() as cluster, mq.Admin(cluster.servers) as admin:
        lost, kept = create(cluster, "lost"), create(cluster, "kept")
        with mq.Producer(cluster.servers) as producer:
            producer.send(lost, b"gone")
        cluster.stop(1)
        (segment,) = [path for path in segment_files(cluster, 1) if path.stat().st_size]
        shutil.rmtree(segment.parent)
        cluster.start(1)
        assert values(cluster, lost) == values(cluster, kept) == []
        losses = admin.describe_coordinator().possible_losses
        assert [loss.election.topic for loss in losses] == [lost]


def test_at_the_reserve_writes_are_refused_while_reads_and_deletion_go_on():
    with Cluster() as cluster:
        topic = create(cluster)
        with mq.Producer(cluster.servers) as producer:
            producer.send(topic, b"before").result()
            cluster.stop(1)
            cluster.start(1, config={"disk_reserve": "1000TiB"})
            with pytest.raises(mq.DiskFull) as refusal:
                producer.send(topic, b"refused").result()
        assert not refusal.value.maybe_written
        assert values(cluster, topic) == [b"before"]
        with mq.Admin(cluster.servers) as admin:
            admin.delete_topic(topic)
        eventually(lambda: not segment_files(cluster, 1))
