"""What a killed node makes of its disk, and what clients find after a loss."""

import os

import pytest
from kio.schema.offset_fetch.v7 import OffsetFetchRequest

import mq
from mq.records import headers
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.faults.observing import (
    await_isr,
    create,
    flip_a_bit,
    kill_and_replay,
    partitions,
    segment_files,
    values,
)
from tests.kafka.admin.test_admin import purge
from tests.kafka.raw import RawClient
from tests.kafka.test_transactions import Producer
from tests.waiting import eventually


def committed(client, group):
    response = client.ask(OffsetFetchRequest(group_id=group, topics=None, require_stable=True))
    return [each.committed_offset for topic in response.topics for each in topic.partitions]


def send(cluster, topic, sent):
    with mq.Producer(cluster.servers) as producer:
        for value in sent:
            producer.send(topic, value).result()


def read_as(cluster, topic, group):
    with mq.Consumer(cluster.servers, topic, group=group, until="end") as consumer:
        return [record.value for record in consumer]


def commit(cluster, topic, group, offset):
    """As a Kafka client that knows no leader epochs."""
    with RawClient(cluster.kafka_address(1)) as client:
        producer = Producer(client)
        producer.init()
        producer.add_group(group)
        producer.bring(group, (topic, offset, None))
        assert producer.end() == "none"
        eventually(lambda: committed(client, group) == [offset])


def test_a_group_whose_offset_outlived_its_records_skips_none_that_take_their_place():
    with Cluster(kafka=True) as cluster:
        topic = create(cluster, config={"flush.messages": -1})
        send(cluster, topic, [b"kept"] * 4)
        cluster.stop(1)
        (segment,) = segment_files(cluster, 1)
        synced = {path: path.read_bytes() for path in segment.parent.iterdir()}
        cluster.start(1)
        send(cluster, topic, [b"lost"] * 6)
        assert len(read_as(cluster, topic, "native")) == 10
        for group, offset in (("kafka", 10), ("taken-over", 10), ("behind", 3)):
            commit(cluster, topic, group, offset)
        kill_and_replay(cluster, 1)
        for path in segment.parent.iterdir():  # The power failed before the topic's next sync.
            os.remove(path)
        for path, data in synced.items():
            path.write_bytes(data)
        assert len(headers(segment.read_bytes())) == 4

        cluster.start(1)
        send(cluster, topic, [b"new"] * 8)
        with RawClient(cluster.kafka_address(1)) as client:
            eventually(lambda: committed(client, "behind") == [3])
            eventually(lambda: committed(client, "kafka") == [4])
        assert read_as(cluster, topic, "taken-over") == [b"new"] * 8
        with pytest.raises(mq.OffsetOutOfRange, match="lost 6 records"):
            read_as(cluster, topic, "native")
        commit(cluster, topic, "kafka", 10)  # A later commit stays where it is.


@pytest.mark.parametrize("config", [{}, {"flush.messages": -1}], ids=["default", "page cache"])
def test_a_flipped_bit_after_a_kill_is_named_and_kept_and_costs_one_record(config):
    with Cluster() as cluster:
        topic, sent = create(cluster, config=config), [b"record %d" % n for n in range(50)]
        send(cluster, topic, sent)
        kill_and_replay(cluster, 1)
        (segment,) = segment_files(cluster, 1)
        flip_a_bit(segment, 3 * headers(segment.read_bytes())[0].size - 3)
        damaged, command = segment.read_bytes(), Mq(cluster.servers)
        assert command("log", "verify", segment.parent).code == 1
        cluster.start(1)
        with pytest.raises(mq.CorruptRecord, match="offset 2"):
            values(cluster, topic)
        cluster.stop(1)
        assert segment.read_bytes() == damaged
        assert command("log", "repair", segment.parent, "--yes").code == 0
        cluster.start(1)
        assert values(cluster, topic) == sent[:2] + sent[3:]


def test_a_replica_that_missed_an_answered_deletion_leads_without_those_records():
    with Cluster(nodes=3, kafka=True) as cluster:
        topic = create(cluster, config={"min.insync.replicas": 1})
        send(cluster, topic, [b"deleted", b"deleted", b"kept"])
        leader = partitions(cluster, topic)[0].leader
        away, other = (node_id for node_id in (1, 2, 3) if node_id != leader)
        cluster.stop(away)
        await_isr(cluster, topic, (leader, other))
        with RawClient(cluster.kafka_address(leader)) as client:
            eventually(lambda: purge(client, topic, 2) == 2)
        cluster.kill(leader)
        cluster.kill(other)
        cluster.start(away)
        with mq.Admin(cluster.servers) as admin:
            eventually(lambda: admin.elect_accepting_loss(topic), 60)
        assert values(cluster, topic) == [b"kept"]
