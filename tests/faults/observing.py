"""Looking at a real cluster from outside."""

import os
from contextlib import contextmanager, suppress

import psutil

import mq
from mq.log import LocalDisk, replay_journals
from tests.waiting import eventually

LARGE = bytes(128 << 10)
"""It goes straight to its segment. So once it is acknowledged, the files have all that came before
it, and reads come from them."""


def create(cluster, topic="orders", **options):
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(topic, **options)
    return topic


def describe(cluster):
    with mq.Admin(cluster.servers) as admin:
        return admin.describe_cluster()


def partitions(cluster, topic):
    return next(each.partitions for each in describe(cluster).topics if each.name == topic)


def await_isr(cluster, topic, nodes):
    eventually(lambda: all(set(p.isr) == set(nodes) for p in partitions(cluster, topic)), 60)


def values(cluster, topic):
    with mq.Consumer(cluster.servers, topic, until="end") as consumer:
        return [record.value for record in consumer]


def segment_files(cluster, node_id):
    """Of every partition on the node, those set aside too."""
    return sorted(cluster.data_dir(node_id).glob("partitions/*/*.log"))


def kill_and_replay(cluster, node_id):
    """Leave all of its batches in its segments, as its next start would before a log opens."""
    cluster.kill(node_id)
    replay_journals(LocalDisk(), cluster.data_dir(node_id) / "partitions")


def flip_a_bit(path, position, bit=0):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), position)


@contextmanager
def paused(*pids):
    """A supervisor may kill a paused child meanwhile."""
    processes = [psutil.Process(pid) for pid in pids]
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
