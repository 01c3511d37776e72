"""A compacted topic on real processes."""

import pytest

import mq
from mq.protocol.errors import MissingKey
from mq.testing import Cluster
from tests.waiting import eventually

SETTINGS = {
    "cleanup.policy": "compact",
    "segment.bytes": "64KiB",
    "segment.ms": "200",
    "delete.retention.ms": "0",
    "min.cleanable.dirty.ratio": "0",
}


def read_all(cluster):
    with mq.Consumer(cluster.servers, "table", until="end") as consumer:
        return [(record.offset, record.key, record.value) for record in consumer]


def test_every_replica_ends_with_the_latest_records_and_without_the_deleted_keys(tmp_path):
    with Cluster(nodes=3, directory=tmp_path) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("table", config=SETTINGS)
        keys = [b"%d" % number for number in range(100)]
        with mq.Producer(cluster.servers, compression="lz4") as producer:
            for round in range(100):
                producer.send_many("table", [b"%50d" % round] * 100, keys)
            producer.send_many("table", [None] * 50, keys[50:])
            producer.flush()
            with pytest.raises(MissingKey):
                producer.send("table", b"keyless").result()
        expected = [(9900 + number, keys[number], b"%50d" % 99) for number in range(50)]
        eventually(lambda: read_all(cluster) == expected)

        with mq.Admin(cluster.servers) as admin:
            leader = admin.describe_topic("table").partitions[0].leader
        cluster.kill(leader)
        cluster.start(leader)  # Tombstones that its successor still has would wait for it.
        eventually(lambda: read_all(cluster) == expected)
