"""Nodes that run out of disk space or of file descriptors."""

import os
import re
import resource
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import zmq

import mq
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.faults.observing import await_isr, create, partitions, values
from tests.waiting import eventually

MIB = 1 << 20


def on_a_small_disk(folder):
    """A prefix for a node that alone sees a tmpfs there, which goes when it does."""
    script = 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"'
    user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", *user, "--mount", "sh", "-c", script, str(folder)]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    return prefix


@contextmanager
def kept_full(disk):
    """Another program takes every byte, and goes on taking what is freed."""
    done = threading.Event()
    with (disk / "hog").open("wb", buffering=0) as hog:

        def take_all():
            with suppress(OSError):
                while hog.write(bytes(64 << 10)):
                    pass

        def keep_taking():
            while not done.wait(0.05):
                take_all()

        take_all()
        taker = threading.Thread(target=keep_taking)
        taker.start()
        try:
            yield
        finally:
            done.set()
            taker.join()
            (disk / "hog").unlink()


def test_on_a_disk_that_another_program_keeps_full_deletion_and_retention_free_space(tmp_path):
    data = tmp_path / "data"
    config = {"data_dir": data, "store": f"sqlite:{data}/store.db", "disk_reserve": "2MiB"}
    with (
        Cluster(config=config, prefixes={1: on_a_small_disk(tmp_path)}) as cluster,
        mq.Admin(cluster.servers) as admin,
    ):
        disk = Path(f"/proc/{cluster.processes(1)['supervisor']}/root{tmp_path}")

        def size_of(*patterns):
            return sum(path.stat().st_size for each in patterns for path in disk.glob(each))

        def stored_mib():
            return size_of("data/partitions/**/*.log", "data/partitions/*.log*") // MIB

        spares = "data/spare", "data/store.db-spare", "data/partitions/ballast"
        with mq.Producer(cluster.servers) as producer:
            for topic in ("deleted", "shortened"):
                admin.create_topic(topic)
                for _ in range(9):
                    producer.send(topic, os.urandom(MIB // 4))
        assert stored_mib() == 4
        eventually(lambda: size_of(*spares) >= 5 * MIB)
        whole = size_of(*spares)

        with kept_full(disk):
            eventually(lambda: Mq(cluster.servers)("cluster", "health").code == 1)
            admin.delete_topic("deleted")
            eventually(lambda: stored_mib() == 2, ignoring=FileNotFoundError)
            admin.alter_topic("shortened", {"retention.ms": "1s"})
            eventually(lambda: stored_mib() == 0, ignoring=FileNotFoundError)
            assert size_of(*spares) < whole

        eventually(lambda: size_of(*spares) == whole)
        assert Mq(cluster.servers)("cluster", "health", "--wait", "--timeout", 60).code == 0
        with mq.Producer(cluster.servers) as producer:
            producer.send("shortened", b"again").result()


def limited_to(files):
    return ["sh", "-c", f'ulimit -n {files} && exec "$@"', "sh"]


def write_everywhere(cluster, topic, count, value):
    with mq.Producer(cluster.servers) as producer:
        for partition in range(count):
            producer.send(topic, value, partition=partition)


def test_300_partitions_fit_256_open_files_and_outlast_having_none_at_all():
    with Cluster(prefixes={1: limited_to(256)}) as cluster:
        topic = create(cluster, partitions=300)
        write_everywhere(cluster, topic, 300, b"a")
        assert values(cluster, topic) == [b"a"] * 300
        assert "descriptor" not in cluster.log(1)

        shard = cluster.processes(1)["shard-0"]
        with mq.Producer(cluster.servers, transport="tcp") as producer:
            resource.prlimit(shard, resource.RLIMIT_NOFILE, (16, 256))
            for partition in range(300):
                producer.send(topic, b"b", partition=partition)
            eventually(lambda: b"file descriptors" in Mq(cluster.servers)("cluster", "health").out)
            resource.prlimit(shard, resource.RLIMIT_NOFILE, (256, 256))
        assert sorted(values(cluster, topic)) == [b"a"] * 300 + [b"b"] * 300
        assert cluster.processes(1)["shard-0"] == shard
        assert "disk error" not in cluster.log(1)


def test_a_shard_without_descriptors_outlives_a_checkup_and_a_change_of_leader():
    with Cluster(3) as cluster, mq.Admin(cluster.servers) as admin:
        topic = create(cluster)
        write_everywhere(cluster, topic, 1, b"a")
        await_isr(cluster, topic, cluster.ids)
        first, _, victim = partitions(cluster, topic)[0].replicas
        shard = cluster.processes(victim)["shard-0"]
        limits = resource.prlimit(shard, resource.RLIMIT_NOFILE)
        resource.prlimit(shard, resource.RLIMIT_NOFILE, (8, limits[1]))
        Mq(cluster.servers)("cluster", "health")
        admin.drain_node(first, force=True)
        eventually(lambda: re.search("Cannot connect|Uncaught", cluster.log(victim)))
        assert "Uncaught" not in cluster.log(victim)
        resource.prlimit(shard, resource.RLIMIT_NOFILE, limits)
        write_everywhere(cluster, topic, 1, b"b")
        await_isr(cluster, topic, cluster.ids)
        assert cluster.processes(victim)["shard-0"] == shard


def test_too_many_connections_leave_earlier_clients_alone_and_the_advised_limit_takes_them():
    limit = limited_to(256)
    with Cluster(prefixes={1: limit}) as cluster, zmq.Context() as context:
        topic, command = create(cluster), Mq(cluster.servers)

        def router_files():
            return psutil.Process(cluster.processes(1)["router"]).num_fds()

        with mq.Producer(cluster.servers, transport="tcp") as earlier, ExitStack() as crowd:
            earlier.send(topic, b"before").result()
            for _ in range(250):
                idle = crowd.enter_context(context.socket(zmq.DEALER))
                idle.linger, idle.reconnect_ivl = 0, 2000
                idle.connect(f"tcp://{cluster.servers}")
            eventually(lambda: b"LimitNOFILE" in command("cluster", "health").out)
            eventually(lambda: router_files() < 256)
            earlier.send(topic, b"meanwhile").result()

            cluster.stop(1)
            limit[:] = limited_to(512)
            cluster.start(1)
            eventually(lambda: router_files() > 256)
            assert command("cluster", "health", "--wait", "--timeout", 60).code == 0
        assert values(cluster, topic) == [b"before", b"meanwhile"]


def test_a_limit_too_low_for_a_node_is_named_at_its_start():
    cluster = Cluster(prefixes={1: limited_to(64)})
    with pytest.raises(mq.Unavailable, match="open files is 64, and this node needs"), cluster:
        pass


def test_a_kafka_listener_that_turns_connections_away_counts_against_health():
    api_versions = struct.pack(">ihhih", 10, 18, 0, 1, -1)
    with Cluster(kafka=True, prefixes={1: limited_to(160)}) as cluster, ExitStack() as crowd:
        host, port = cluster.kafka_servers.split(":")

        def is_served():
            client = crowd.enter_context(socket.create_connection((host, int(port))))
            with suppress(ConnectionError):
                client.sendall(api_versions)
                return bool(client.recv(4))
            return False

        def is_named():
            return b"Kafka listener of node 1" in Mq(cluster.servers)("cluster", "health").out

        assert all(is_served() for _ in range(80))
        eventually(lambda: not is_served() and is_named())
