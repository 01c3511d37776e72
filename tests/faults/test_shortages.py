"""Nodes that run out of disk space or of file descriptors."""

import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import mq
from mq.testing import Cluster
from tests.cli.running import Mq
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
