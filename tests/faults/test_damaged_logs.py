"""Every field of every file of a log is damaged, each in a partition of its own, on real nodes.

Whoever reads gets the right records, or the first of them and then an error that names the file.
"""

import shutil
from contextlib import closing, suppress
from itertools import product
from random import Random

import confluent_kafka as kafka
import pytest

import mq
from mq.log.offline import ReadOnlyDisk, StoredLog, verify
from mq.records import headers, stamp
from mq.testing import Cluster
from tests.chaos.replicas import folders
from tests.faults.observing import create, flip_a_bit, kill_and_replay, partitions, values
from tests.log.rig import Rig, in_transaction, marker, stamped
from tests.waiting import eventually

SEED = 12
INTERNAL_TOPICS = "__offsets", "__transactions"
WORKERS = ["worker-1", "worker-2", "worker-3"]
HEADER = {
    "base offset": (0, 8),
    "low byte of the base offset": (7, 1),
    "length": (8, 4),
    "leader epoch": (12, 4),
    "magic": (16, 1),
    "crc": (17, 4),
    "attributes": (21, 2),
    "last offset delta": (23, 4),
    "timestamps": (27, 16),
    "producer": (43, 10),
    "sequence": (53, 4),
    "count": (57, 4),
    "records": (61, 17),
}


def write_template():
    """The files of a killed log, and its committed records.

    It has a full segment and an active one, with gaps and transactions. The last batches follow
    the checkpoint, in an epoch of their own.
    """
    rig = Rig()
    rig.open(retention_ms=-1, flush_messages=1)

    def copy(batch, epoch=0):
        stamp(batch, rig.log.end_offset + 16, epoch)
        rig.log.append_copied(memoryview(batch), rig.now_ms)

    for number in range(12):
        copy(stamped([b"%6000d" % number], 0, **in_transaction(number)))
        copy(marker(number, 0, commit=number % 3 > 0))
    rig.log.high_watermark = rig.log.end_offset
    for _ in range(70):  # So many seconds with writes give the log a file of times.
        rig.append(b"timed")
        rig.tick(1100)
    rig.restart()
    for number in range(3):
        copy(stamped([b"late %9d" % number] * 2, 0), epoch=1)
    rig.sync()
    rig.log.high_watermark = rig.log.end_offset
    records = [(record.offset, record.value) for record in rig.records(committed=True)]
    return {path.name: rig.disk.contents(path) for path in rig.disk.files(rig.folder)}, records


def harms(files):
    """By name: the file, and a range of bytes to flip a bit in, or what else becomes of it."""
    first, last = sorted(name for name in files if name.endswith(".log"))
    found = {}
    for where, name, number in ("synced", first, 2), ("after the checkpoint", last, -2):
        start = sum(header.size for header in headers(files[name])[:number])
        for field, (at, length) in HEADER.items():
            found[f"{field} of a batch {where}"] = name, range(start + at, start + at + length)
    start = sum(header.size for header in headers(files[first])[:1])
    found["type of a marker"] = first, range(start + 69, start + 70)
    for name, data in files.items():
        found[f"{name} missing"] = name, "missing"
        kind = name.rpartition(".")[2]
        if data:
            found[f"{name} cut"] = name, "cut"
        if kind in ("index", "aborted", "gaps", "times"):
            for column in range(2 if kind in ("gaps", "times") else 3):
                found[f"column {column} of {name}"] = name, range(8 * column, 8 * column + 2)
            found[f"last entry of {name}"] = name, range(len(data) - 8, len(data) - 7)
        elif data.startswith(b"mq "):
            line = data.index(b"\n")
            for part, (at, end) in {
                "kind": (0, line - 11),
                "version": (line - 10, line - 9),
                "crc": (line - 8, line),
                "body": (line, len(data.rstrip(b"\0"))),
            }.items():
                found[f"{part} of {name}"] = name, range(at, end)
        elif kind.startswith("epoch-"):
            found["epoch in its file's name"] = name, name.replace("epoch-1", "epoch-3")
            found["offset in an epoch file's name"] = name, f"{int(name[:20]) ^ 1:020}{name[20:]}"
    return found


FILES, RECORDS = write_template()
HARMS = harms(FILES)


def install(folder, name=None, harm=None, random=None):
    label = (folder / "label").read_bytes()
    shutil.rmtree(folder)
    folder.mkdir()
    for each, data in (FILES | {"label": label}).items():
        (folder / each).write_bytes(data)
    if isinstance(harm, range):
        flip_a_bit(folder / name, random.choice(harm), random.randrange(8))
    elif harm == "missing":
        (folder / name).unlink()
    elif harm == "cut":
        (folder / name).write_bytes(FILES[name][: random.randrange(len(FILES[name]))])
    elif harm:
        (folder / name).rename(folder / harm)


def commit(cluster, worker):
    with mq.Producer(cluster.servers, transactional_id=worker) as producer, producer.transaction():
        producer.send("output", worker.encode())


@pytest.fixture(scope="module")
def cluster():
    """`sole` has only the damaged replica. `shared` has a sound one and an empty one besides."""
    random = Random(SEED)
    with Cluster(nodes=3, kafka=True) as cluster:
        kept = {"retention.ms": -1}
        create(cluster, "sole", partitions=len(HARMS), replicas=1, config=kept)
        create(cluster, "input", partitions=1)
        # Two of its replicas are harmed, so the election must hear all three.
        config = kept | {"min.insync.replicas": 3}
        create(cluster, "shared", partitions=len(HARMS), replicas=3, config=config)
        with mq.Producer(cluster.servers) as producer:
            for _ in range(10):
                producer.send("input", b"v", partition=0)
        with mq.Consumer(cluster.servers, "input", group="readers", until="end") as consumer:
            assert len(list(consumer)) == 10
        create(cluster, "output", partitions=1)
        for worker in WORKERS:
            commit(cluster, worker)
        with mq.Admin(cluster.servers) as admin:
            topics = {name: admin.describe_topic(name) for name in ("sole", "shared")}
        eventually(
            lambda: len(list(cluster.folder.glob("*/partitions/*/label"))) >= 4 * len(HARMS) + 12
        )
        for node_id in cluster.ids:
            kill_and_replay(cluster, node_id)
        cluster.folders = {node_id: folders(cluster, node_id) for node_id in cluster.ids}
        for topic in topics["sole"], topics["shared"]:
            for partition, harm in zip(topic.partitions, HARMS.values(), strict=True):
                damaged, *others = (
                    cluster.folders[n][topic.name, partition.partition] for n in partition.replicas
                )
                install(damaged, *harm, random)
                if others:
                    install(others[0])
                    shutil.rmtree(others[1])
        for node_id, name in product(cluster.ids, INTERNAL_TOPICS):  # A bad batch on every node.
            (path,) = cluster.folders[node_id][name, 0].glob("*.log")
            found = headers(path.read_bytes())
            flip_a_bit(path, sum(header.size for header in found[:-node_id]) + 62)
        for node_id in cluster.ids:
            cluster.start(node_id, wait=False)
        for node_id in cluster.ids:
            cluster.start(node_id)
        cluster.topics = topics
        yield cluster


def read_with_the_sdk(cluster, topic):
    found = {}
    for number in range(len(HARMS)):
        records, error = [], None
        try:
            with mq.Consumer(cluster.servers, topic, partitions=[number], until="end") as consumer:
                for record in consumer:
                    records.append((record.offset, record.value))
        except mq.CorruptRecord as damage:
            error = str(damage)
        found[number] = records, error
    return found


def read_with_kafka(cluster, topic):
    """With its defaults, which check no CRC."""
    settings = {
        "bootstrap.servers": cluster.kafka_servers,
        "group.id": "none",
        "enable.auto.commit": False,
    }
    records, errors = {number: [] for number in range(len(HARMS))}, {}
    with closing(kafka.Consumer(settings | {"enable.partition.eof": True})) as consumer:
        consumer.assign([kafka.TopicPartition(topic, number, 0) for number in records])

        def all_have_ended():
            for message in consumer.consume(10_000, 0.1):
                if (error := message.error()) is None:
                    records[message.partition()].append((message.offset(), message.value()))
                else:
                    errors.setdefault(message.partition(), error)
            return len(errors) == len(records)

        eventually(all_have_ended, 60)
    at_end = kafka.KafkaError._PARTITION_EOF
    return {
        n: (records[n], None if errors[n].code() == at_end else errors[n].name()) for n in records
    }


def test_the_template_has_every_kind_of_file():
    kinds = {name.rpartition(".")[2] for name in FILES}
    assert kinds == {
        "log",
        "index",
        "aborted",
        "gaps",
        "producers",
        "times",
        "checkpoint",
        "label",
        "synced",
        "epoch-1",
    }


def test_a_follower_gets_the_right_records_and_so_do_clients_after_it(cluster):
    def stuck():
        found = zip(HARMS, partitions(cluster, "shared"), strict=True)
        return {harm: partition for harm, partition in found if len(partition.isr) < 3}

    with suppress(AssertionError):
        eventually(lambda: not stuck(), 60)
    assert stuck() == {}
    topic, wrong = cluster.topics["shared"], []
    expected = b"".join(data for name, data in sorted(FILES.items()) if name.endswith(".log"))
    for partition, harm in zip(topic.partitions, HARMS, strict=True):
        folder = cluster.folders[partition.replicas[2]]["shared", partition.partition]
        if b"".join(path.read_bytes() for path in sorted(folder.glob("*.log"))) != expected:
            wrong.append(harm)
    assert wrong == []
    found = read_with_kafka(cluster, "shared")
    assert [harm for number, harm in enumerate(HARMS) if found[number] != (RECORDS, None)] == []


@pytest.mark.parametrize("read", [read_with_kafka, read_with_the_sdk])
def test_a_sole_replica_gives_the_right_records_or_a_named_error(cluster, read):
    found, wrong = read(cluster, "sole"), {}
    for number, harm in enumerate(HARMS):
        records, error = found[number]
        is_named = error == "INVALID_MSG" or f"-{number}/" in str(error)
        if records != (RECORDS[: len(records)] if is_named else RECORDS):
            wrong[harm] = len(records), error
    assert wrong == {}
    assert 20 < sum(error is None for _, error in found.values()) < len(HARMS) - 20


def test_a_group_keeps_its_offsets_with_a_bad_batch_in_each_replica_of_them(cluster):
    with mq.Producer(cluster.servers) as producer:
        producer.send("input", b"new", partition=0)
    with mq.Consumer(cluster.servers, "input", group="readers", until="end") as consumer:
        assert [record.value for record in consumer] == [b"new"]


def test_transactions_go_on_with_a_bad_batch_in_each_replica_of_their_topic(cluster):
    commit(cluster, WORKERS[0])
    assert values(cluster, "output") == [worker.encode() for worker in (*WORKERS, WORKERS[0])]
    for node_id in cluster.ids:
        folder = cluster.folders[node_id]["__transactions", 0]
        eventually(lambda folder=folder: not verify(StoredLog(ReadOnlyDisk(), folder)).damage, 60)
