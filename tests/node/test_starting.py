"""Starts that must be refused with one line, and starts that must wait and say why."""

import socket
import sqlite3
from contextlib import ExitStack, closing

import pytest

import mq
from mq.node import NodeConfig
from mq.node.listeners import open_listeners
from mq.testing import Cluster
from mq.testing.ports import reserved_port
from mq.transport.address import Address
from tests.etcd import Etcd
from tests.node.observing import alive_nodes, create_topic, open_paths, record_of
from tests.waiting import eventually


def refusal(attempt, *arguments, **options):
    """The last line of a start that fails."""
    with pytest.raises(mq.Error, match="did not start") as raised:
        attempt(*arguments, **options)
    assert "Traceback" not in str(raised.value)
    return str(raised.value).splitlines()[-1]


def start_alone(**config):
    with Cluster(config=config):
        pass


@pytest.mark.parametrize("setting", ["listen", "peer_port"])
def test_a_taken_port_is_named_with_the_setting_to_change(setting):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        line = refusal(
            start_alone, **{setting: f"127.0.0.1:{port}" if setting == "listen" else port}
        )
    assert f"127.0.0.1:{port}: the port is in use" in line
    assert setting in line.split("choose another")[1]


def test_a_misspelt_setting_is_named():
    assert "'shard'. Did you mean 'shards'?" in refusal(start_alone, shard=2)


def test_a_store_in_a_missing_folder_is_named(tmp_path):
    assert "missing/x.db" in refusal(start_alone, store=f"sqlite:{tmp_path}/missing/x.db")


def test_a_second_broker_on_a_folder_is_told_who_has_it(cluster):
    line = refusal(start_alone, data_dir=cluster.data_dir(1))
    assert f"in use by another broker (process {cluster.processes(1)['supervisor']}" in line
    assert alive_nodes(cluster, asking=1) == {1}


def test_every_child_holds_the_folders_lock(cluster):
    for pid in cluster.pids(1):
        assert str(cluster.data_dir(1).resolve()) in open_paths(pid)


def test_a_second_node_with_a_live_nodes_id_is_refused():
    with Cluster() as first:
        before = first.processes(1)
        line = refusal(start_alone, store=f"sqlite:{first.folder}/store.db")
        assert "Two nodes have the id 1" in line
        assert first.address(1) in line
        create_topic(first, "still-works")
        assert first.processes(1) == before


def copy_store(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def test_an_empty_foreign_or_rolled_back_store_is_refused_and_nothing_is_lost(cluster, tmp_path):
    with Cluster() as ours:
        copy_store(ours.folder / "store.db", tmp_path / "old.db")
        create_topic(ours, "orders", partitions=2)
        assert ours.stop(1) == 0
        partitions = ours.data_dir(1) / "partitions"
        files, clean_stop = sorted(partitions.glob("*-*/*")), record_of(ours)["clean_stop"]
        assert files
        for store, cause in [
            (tmp_path / "empty.db", "empty"),
            (tmp_path / "old.db", "rolled back"),
            (cluster.folder / "store.db", record_of(cluster)["cluster_id"]),
        ]:
            assert cause in refusal(ours.start, 1, config={"store": f"sqlite:{store}"})
            assert sorted(partitions.glob("*-*/*")) == files
            assert record_of(ours)["clean_stop"] == clean_stop
        ours.start(1, config={"store": f"sqlite:{ours.folder}/store.db"})
        with mq.Admin(ours.servers) as admin:
            assert len(admin.describe_topic("orders").partitions) == 2


def test_a_corrupt_store_is_named_with_its_cure():
    with Cluster() as cluster:
        assert cluster.stop(1) == 0
        with open(cluster.folder / "store.db", "r+b") as store:
            store.seek(4096)
            store.write(b"\xff" * 8192)
        line = refusal(cluster.start, 1)
    assert "store.db is damaged" in line
    assert "mq store rebuild" in line


def test_a_node_says_that_it_waits_for_its_store_and_starts_once_that_is_up(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(store=etcd.url) as cluster:
        assert cluster.stop(1) == 0
        etcd.kill(0)
        cluster.start(1, wait=False)
        eventually(lambda: f"Waiting for the store {etcd.url}" in cluster.log(1))
        eventually(lambda: "refused" in cluster.log(1))
        assert cluster.stop(1) == 0
        assert record_of(cluster)["clean_stop"], "a start that never joined has written nothing"
        etcd.start(0)
        cluster.start(1)
        create_topic(cluster, "orders")


def test_an_advertised_host_without_a_port_takes_the_ports_that_are_listened_on():
    with reserved_port() as port, ExitStack() as cleanup:
        config = NodeConfig(listen=Address("127.0.0.1", port), advertise=Address("mq1.test", 0))
        listeners = open_listeners(config, 2, cleanup)
    assert listeners.router.advertised == ("mq1.test", port)
    assert {each.advertised.host for each in (listeners.coordinator, *listeners.shards)} == {
        "mq1.test"
    }


def test_modules_in_the_working_folder_are_not_imported(tmp_path, monkeypatch):
    (tmp_path / "mq").mkdir()
    for trap in ("mq/__init__.py", "random.py"):
        (tmp_path / trap).write_text("raise SystemExit('imported from the working folder')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MQ_SHARDS", "meant for another node")
    with Cluster(config={"data_dir": "data", "store": "sqlite:meta.db"}):
        assert (tmp_path / "data" / "node.json").exists()
        assert (tmp_path / "meta.db").exists()
