"""What clients with default settings get from three nodes whose recent batches are damaged."""

import os
from contextlib import closing

import confluent_kafka as kafka
import pytest

import mq
from mq.testing import Cluster
from tests.chaos.replicas import folders
from tests.faults.observing import LARGE, await_isr, create, partitions
from tests.waiting import eventually

SENT = [b"pay 100 %d " % number + bytes(8000) for number in range(24)] + [LARGE]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=3, kafka=True) as cluster:
        yield cluster


def fill(cluster, topic, **config):
    create(cluster, topic, partitions=1, config={"min.insync.replicas": 3} | config)
    with mq.Producer(cluster.servers) as producer:
        for value in SENT:
            producer.send(topic, value).result()
    return topic


def segments(cluster, node_id, topic):
    return sorted(folders(cluster, node_id)[topic, 0].glob("*.log"))


def raise_a_payment(path):
    """The page leaves memory, and another reader brings it back from the disk."""
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"pay 900", file.read().index(b"pay 100"))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert b"pay 900" in path.read_bytes()


def test_a_kafka_client_that_checks_no_crc_gets_what_was_sent(cluster):
    topic, received = fill(cluster, "recent"), []
    raise_a_payment(*segments(cluster, partitions(cluster, topic)[0].leader, topic))
    settings = {"bootstrap.servers": cluster.kafka_servers, "group.id": "none"}
    with closing(kafka.Consumer(settings | {"enable.auto.commit": False})) as consumer:
        consumer.assign([kafka.TopicPartition(topic, 0, 0)])

        def has_all():
            received.extend(message.value() for message in consumer.consume(100, 0.1))
            return len(received) >= len(SENT)

        eventually(has_all, 60)
    assert [value[:11] for value in received] == [value[:11] for value in SENT]


def test_a_bad_byte_in_another_segment_of_each_replica_heals_on_all_of_them(cluster):
    topic = fill(cluster, "scattered", **{"segment.bytes": "64KiB"})
    paths = [segments(cluster, node_id, topic)[node_id - 1] for node_id in cluster.ids]
    sound = [path.read_bytes() for path in paths]
    for path in paths:
        raise_a_payment(path)

    received = []
    with mq.Consumer(cluster.servers, topic, until="end") as consumer:

        def has_all():
            received.extend(record.value for record in consumer.poll(0.1))
            return len(received) >= len(SENT)

        eventually(has_all, 60)
    assert received == SENT
    with mq.Producer(cluster.servers) as producer:
        assert producer.send(topic, b"more").result().offset == len(SENT)
    eventually(lambda: all(map(bytes.startswith, (path.read_bytes() for path in paths), sound)), 60)
    await_isr(cluster, topic, cluster.ids)
