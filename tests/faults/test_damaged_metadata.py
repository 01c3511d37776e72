"""A changed bit in `node.json` or the store gives what was stored, or an error that names it."""

import shutil
import subprocess
import sys
from contextlib import closing
from random import Random

import pytest

import mq
from mq.coordinator.store import metadata_log
from mq.coordinator.store.contract import HEAD_KEY, StoreDamaged
from mq.coordinator.store.location import SqliteLocation
from mq.coordinator.store.sqlite import SqliteStore
from mq.node.folder import load_record
from mq.node.offline import repair_record
from mq.testing import Cluster
from tests.faults.observing import create, flip_a_bit, values


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A data folder with its store, and the store's write-ahead log as a kill leaves it."""
    folder = tmp_path_factory.mktemp("stopped") / "data"
    with Cluster(store=f"sqlite:{folder}.db", node_config={1: {"data_dir": folder}}) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.delete_topic(create(cluster, "gone"))
        create(cluster, "kept", partitions=1)
        with mq.Producer(cluster.servers) as producer:
            producer.send("kept", b"first")
        cluster.kill(1)
    return folder


def test_every_byte_of_a_nodes_record(stopped, tmp_path):
    random, sound = Random(1), (stopped / "node.json").read_bytes()
    for position in range(len(sound)):
        (path := tmp_path / "node.json").write_bytes(sound)
        flip_a_bit(path, position, random.randrange(8))
        with pytest.raises(mq.Error, match=r"node\.json is damaged"):
            load_record(tmp_path)


def copy_node(stopped, tmp_path):
    """The settings of a cluster on a copy of the folder and the store."""
    ignore = shutil.ignore_patterns("*.sock", "*-shm")
    shutil.copytree(stopped.parent, tmp_path, ignore=ignore, dirs_exist_ok=True)
    return {
        "store": f"sqlite:{tmp_path}/data.db",
        "node_config": {1: {"data_dir": tmp_path / "data"}},
    }


def relied_on(record):
    """The fields that a node waits for. In the others, a kill can leave the copy a save behind."""
    return record.node_id, record.folder_id, record.cluster_id, record.incarnation, record.boot_id


def test_a_lone_node_starts_from_the_copy_of_its_record(stopped, tmp_path):
    settings, sound = copy_node(stopped, tmp_path), load_record(stopped)
    (tmp_path / "data/node.json").unlink()
    assert relied_on(load_record(tmp_path / "data")) == relied_on(sound)
    (tmp_path / "data/node.json").write_bytes(b"\0" * 100)
    with pytest.raises(mq.Error, match="Start the node"):
        repair_record(tmp_path / "data", None)
    with Cluster(**settings) as cluster:
        assert values(cluster, "kept") == [b"first"]
    (tmp_path / "data/node.json.copy").unlink()
    assert load_record(tmp_path / "data").folder_id == sound.folder_id


def test_a_lone_node_that_has_lost_both_keeps_its_records_through_the_advice(stopped, tmp_path):
    settings, folder = copy_node(stopped, tmp_path), tmp_path / "data"
    for path in folder.glob("node.json*"):
        flip_a_bit(path, 30)
    with pytest.raises(mq.Error, match="mq store repair-node"):
        load_record(folder)
    with pytest.raises(mq.InvalidConfig, match=r"are \[1\]"):
        repair_record(folder, 2)
    subprocess.run([sys.executable, "-m", "mq", "store", "repair-node", folder], check=True)
    assert load_record(folder).cluster_id == load_record(stopped).cluster_id
    with Cluster(**settings) as cluster:
        with mq.Producer(cluster.servers) as producer:
            producer.send("kept", b"second")
        assert values(cluster, "kept") == [b"first", b"second"]


def contents(stored):
    head = metadata_log.decode_head(stored)
    return head, metadata_log.decode_entries(head, stored)


def read_copy(stopped, folder, suffix="", position=None, bit=0):
    for each in folder.iterdir():
        each.unlink()
    for each in stopped.parent.glob("data.db*"):
        if not each.name.endswith("-shm"):
            shutil.copy(each, folder)
    if position is not None:
        flip_a_bit(folder / f"data.db{suffix}", position, bit)
    with closing(SqliteStore(SqliteLocation(folder / "data.db"))) as store:
        return store.read(metadata_log.PREFIX)


def test_every_byte_of_the_stores_head_and_of_its_entries(stopped, tmp_path):
    random, values = Random(2), read_copy(stopped, tmp_path)
    sound, refused = contents(values), 0
    for key, value in values.items():
        for position in range(len(value)):
            changed = bytearray(value)
            changed[position] ^= 1 << random.randrange(8)
            try:
                assert contents(values | {key: bytes(changed)}) == sound, (key, position)
            except metadata_log.UnusableStore:
                refused += 1
    assert refused > len(values[HEAD_KEY])


def test_the_sqlite_file(stopped, tmp_path):
    """Each byte of its header, and a sample of the others that are in use."""
    (folded := tmp_path / "folded").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    sound = contents(read_copy(stopped, folded))
    random, stored = Random(3), (folded / "data.db").read_bytes()
    used = [position for position, byte in enumerate(stored) if byte]
    for position in (*range(100), *random.sample(used, 100)):
        try:
            values = read_copy(folded / "data", scratch, "", position, random.randrange(8))
            assert contents(values) == sound, position
        except (mq.Error, metadata_log.UnusableStore, StoreDamaged):
            pass


def test_a_node_refuses_a_store_that_damage_to_its_write_ahead_log_has_rolled_back(
    stopped, tmp_path
):
    settings = copy_node(stopped, tmp_path)
    flip_a_bit(tmp_path / "data.db-wal", 100)
    with pytest.raises(mq.Unavailable, match=r"is empty|rolled back"), Cluster(**settings):
        pass
