"""`mq store` on real nodes, whose stores are moved and lost."""

import os

import pytest

from mq import Admin, Consumer, Producer, Unavailable
from mq.testing import Cluster
from mq.testing.local import LocalCluster
from mq.testing.ports import reserved_port
from tests.cli.running import Mq
from tests.etcd import Etcd
from tests.waiting import eventually

mq = Mq("")


def write(servers, *values):
    with Producer(servers, transactional_id="till") as producer, producer.transaction():
        producer.send_many("orders", values)


def read_on(servers):
    with Consumer(servers, "orders", group="billing", until="end") as consumer:
        return [record.value for record in consumer]


def test_one_node_grows_into_a_cluster_with_its_records_offsets_and_transactions(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(directory=tmp_path) as first:
        with Admin(first.servers) as admin:
            admin.create_topic("orders")
        write(first.servers, b"read before")
        assert read_on(first.servers) == [b"read before"]
        write(first.servers, b"unread")
        old = f"sqlite:{first.folder}/store.db"
        (tmp_path / "node.toml").write_text(f'store = "{old}"\n')
        migrate = ["store", "migrate", "--config", tmp_path / "node.toml", "--to", etcd.url, "-y"]
        assert "A coordinator is running" in mq(*migrate).refusal(1)

        first.stop(1)
        assert mq(*migrate, "--json").json()["topics"].keys() == {
            "orders",
            "__offsets",
            "__transactions",
        }
        with pytest.raises(Unavailable, match=f"has moved. Point --store at {etcd.url}"):
            first.start(1)

        first.start(1, config={"store": etcd.url})
        with reserved_port() as second, reserved_port() as third:
            settings = {
                node_id: {"listen": f"127.0.0.1:{port}", "store": etcd.url, "shards": 1}
                for node_id, port in ((2, second), (3, third))
            }
            with LocalCluster(tmp_path / "more", settings, capture_logs=True) as more:
                write(more.servers, b"written after")
                assert read_on(more.servers) == [b"unread", b"written after"]
                with Admin(more.servers) as admin:
                    eventually(
                        lambda: len(admin.describe_topic("__offsets").partitions[0].isr) == 3
                    )


def test_a_rebuilt_store_has_all_that_was_acknowledged_while_a_node_was_away(tmp_path):
    with Cluster(3, directory=tmp_path) as cluster:
        with Admin(cluster.servers) as admin:
            admin.create_topic("orders")
            admin.create_topic("gone")
            write(cluster.servers, b"read before")
            assert read_on(cluster.servers) == [b"read before"]
            away = admin.describe_topic("orders").partitions[0].leader
            cluster.stop(away)
            admin.delete_topic("gone")
            admin.alter_topic("orders", {"retention.ms": "30d"})
            config = admin.describe_topic("orders").config
        write(cluster.servers, b"while away")
        first, second = (node_id for node_id in cluster.ids if node_id != away)
        inventory = ["store", "inventory", cluster.data_dir(first), tmp_path / "inventory"]
        assert "Stop it first" in mq(*inventory).refusal(1)
        cluster.kill(first)
        cluster.kill(second)
        for file in cluster.folder.glob("store.db*"):
            file.unlink()

        assert mq(*inventory).code == mq(*inventory).code == 0
        for taken in (tmp_path / "inventory", cluster.data_dir(second) / "node.json"):
            overwrite = mq("store", "inventory", cluster.data_dir(second), taken)
            assert "Name another file" in overwrite.refusal(2)
        rebuild = ["store", "rebuild", "--to", f"sqlite:{cluster.folder}/store.db", "-y", "--json"]
        rebuild += [tmp_path / "inventory", cluster.data_dir(away)]
        refused = mq(*rebuild)
        assert "--accept-loss" in refused.refusal(1)
        assert refused.json()["missing_nodes"] == [second]
        assert not (cluster.folder / "store.db").exists()
        assert mq(*rebuild, cluster.data_dir(second)).json()["possible_losses"] == []

        cluster.start(away)
        cluster.start(first, wait=False)
        cluster.start(second)
        write(cluster.servers, b"written after")
        assert read_on(cluster.servers) == [b"while away", b"written after"]
        with Admin(cluster.servers) as admin:
            assert admin.list_topics() == ["orders"]
            assert admin.describe_topic("orders").config == config
            eventually(lambda: len(admin.describe_topic("orders").partitions[0].isr) == 3)


def test_whatever_commands_store_is_for_its_owner_alone(tmp_path):
    with Cluster(directory=tmp_path) as cluster:
        with Admin(cluster.servers) as admin:
            admin.create_topic("orders")
        write(cluster.servers, b"a secret")
        cluster.stop(1)
        folder, made = cluster.data_dir(1), tmp_path / "made"
        made.mkdir()
        (segment,) = (log for log in folder.rglob("*.log") if b"a secret" in log.read_bytes())
        segment.write_bytes(segment.read_bytes().replace(b"a secret", b"a Secret"))
        umask = os.umask(0)
        try:
            for command in (
                ("store", "inventory", folder, made / "inventory"),
                ("store", "rebuild", folder, "--to", f"sqlite:{made}/a.db", "-y"),
                (
                    "store",
                    "migrate",
                    f"--from=sqlite:{made}/a.db",
                    f"--to=sqlite:{made}/b.db",
                    "-y",
                ),
                ("log", "repair", folder, "--yes"),
            ):
                assert mq(*command).code == 0
        finally:
            os.umask(umask)
        stored = [*made.iterdir(), *folder.rglob("*")]
        assert [path for path in stored if path.stat().st_mode & 0o077] == []

        folder.chmod(0o755)
        cluster.start(1)
        assert not folder.stat().st_mode & 0o007
