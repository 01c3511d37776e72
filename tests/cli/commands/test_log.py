"""`mq log` on the files of real nodes."""

import errno
import json
import shutil

from mq import Admin, Consumer, Producer
from mq.cli.app import run
from mq.log.io.disk import LocalFile
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.log.rig import Rig
from tests.log.test_journal import journalling
from tests.waiting import eventually

mq = Mq("")
VALUES = [b"first", b"second", b"third \x1b[2J\xc2\x9b"]


def write(cluster, values):
    with Producer(cluster.servers) as producer:
        for value in values:
            producer.send("orders", value).result()


def read(cluster):
    with Consumer(cluster.servers, "orders", until="end") as consumer:
        return [record.value for record in consumer]


def segment_of(cluster, node_id):
    (segment,) = cluster.data_dir(node_id).glob("partitions/*-0/*.log")
    return segment


def flip_a_bit(segment, value):
    data = bytearray(segment.read_bytes())
    data[data.index(value)] ^= 1
    segment.write_bytes(data)


def test_deleted_records_are_neither_shown_nor_counted(tmp_path):
    rig = Rig(tmp_path)
    rig.open()
    rig.append(*VALUES)
    rig.log.high_watermark = 3
    rig.log.delete_below(2)
    rig.stop()
    rig.threads.close()
    (segment,) = rig.files(".log")
    assert "1 record," in mq("log", "verify", segment).lines[0]
    assert [line.split()[0] for line in mq("log", "dump", segment, "--records").lines] == [
        "offset=2"
    ]


def test_a_repair_does_not_go_on_without_batches_that_the_replay_failed_to_write(
    tmp_path, monkeypatch
):
    rig = journalling(tmp_path / "running")
    folder = shutil.copytree(rig.root, tmp_path / "killed") / rig.folder.name
    rig.stop()
    rig.threads.close()
    flip_a_bit(*folder.glob("*.log"), rig.stored[0])

    def fail_once(*_):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFile, "write", fail_once)
    assert run(["log", "repair", str(folder), "--yes"]) == 0
    dumped = mq("log", "dump", folder, "--records", "--json").lines
    assert [json.loads(line)["value"].encode() for line in dumped] == rig.stored[1:]


def test_a_single_nodes_damage_is_found_shown_and_repaired(tmp_path):
    with Cluster(directory=tmp_path) as cluster:
        with Admin(cluster.servers) as admin:
            admin.create_topic("orders")
        write(cluster, [*VALUES, b"fourth"])
        folder, segment = cluster.data_dir(1), segment_of(cluster, 1)
        assert "A node is running" in mq("log", "verify", folder).err
        assert "Stop it first" in mq("log", "repair", folder, "--yes").refusal(1)
        cluster.stop(1)
        whole = segment.read_bytes()

        segment.write_bytes(whole + whole[:30])
        assert "torn tail" in mq("log", "verify", segment).lines[0]

        segment.write_bytes(whole[:-3])
        flip_a_bit(segment, b"second")
        damaged = segment.read_bytes()
        verified = mq("log", "verify", folder, "orders/0", "--json")
        assert "mq log repair" in verified.refusal(1)
        findings = verified.json()["logs"][0]["findings"]
        assert [(each["file"], each["first_offset"]) for each in findings] == [
            (str(segment), 1),
            (str(segment), 3),
        ]

        dumped = mq("log", "dump", folder, "orders", "--records", "--json", "-o", 1)
        assert dumped.code == 1
        assert [json.loads(line)["value"] for line in dumped.out.splitlines()] == [
            VALUES[2].decode()
        ]
        assert dumped.out.decode().rstrip("\n").isprintable()

        unasked = mq("log", "repair", folder)
        assert "--yes" in unasked.refusal(2)
        assert b"It drops 2 records: offset 1, offset 3." in unasked.out
        assert segment.read_bytes() == damaged
        assert mq("log", "repair", folder, "--yes").code == 0
        (kept,) = folder.glob("partitions/*.before-repair-1/*.log")
        assert kept.read_bytes() == damaged

        cluster.start(1)
        write(cluster, [b"fifth"])
        assert read(cluster) == [VALUES[0], VALUES[2], b"fifth"]


def test_a_repair_frees_the_followers_and_never_stays_beside_a_whole_replica(tmp_path):
    with Cluster(2, directory=tmp_path) as cluster, Admin(cluster.servers) as admin:
        admin.create_topic("orders", config={"min.insync.replicas": 1})
        write(cluster, VALUES)
        cluster.stop(2)
        write(cluster, [b"only on one", b"last"])
        cluster.stop(1)
        flip_a_bit(segment_of(cluster, 1), b"second")
        flip_a_bit(segment_of(cluster, 1), b"only on one")
        repaired = mq("log", "repair", cluster.data_dir(1), "--yes")
        assert "copying a healthy replica" in repaired.lines[-1]

        cluster.start(1, wait=False)
        cluster.start(2)
        eventually(lambda: "is copied again" in cluster.log(1))
        eventually(lambda: len(admin.describe_topic("orders").partitions[0].isr) == 2)
        cluster.stop(2)
        assert read(cluster) == [*VALUES, b"last"]
