"""ListOffsets and OffsetForLeaderEpoch, and what readers are told around a change of leader."""

from importlib import import_module
from uuid import uuid4

import pytest
from kio.schema.offset_for_leader_epoch.v3 import request as epochs

import mq
from mq.records import headers
from mq.testing import Cluster
from tests.kafka.fetching import codes_in, fetch_request, make, partitions_in, values_in
from tests.kafka.raw import RawClient
from tests.waiting import eventually

LATEST, EARLIEST = -1, -2


def list_offsets(client, topic, times, version=5, isolation=0):
    """`times` pairs partitions with what is asked of them."""
    schema = import_module(f"kio.schema.list_offsets.v{version}.request")
    asked = tuple(schema.ListOffsetsPartition(partition_index=n, timestamp=at) for n, at in times)
    topics = (schema.ListOffsetsTopic(name=topic, partitions=asked),)
    request = make(
        schema.ListOffsetsRequest, replica_id=-1, topics=topics, isolation_level=isolation
    )
    return [
        each.error_code.name if each.error_code else (each.offset, each.timestamp)
        for each in client.ask(request).topics[0].partitions
    ]


def end_of_epoch(client, topic, epoch):
    asked = epochs.OffsetForLeaderPartition(partition=0, leader_epoch=epoch)
    topics = (epochs.OffsetForLeaderTopic(topic=topic, partitions=(asked,)),)
    (found,) = client.ask(epochs.OffsetForLeaderEpochRequest(topics=topics)).topics[0].partitions
    return found.error_code.name if found.error_code else (found.leader_epoch, found.end_offset)


@pytest.fixture
def topic(kafka):
    name = f"dated-{uuid4().hex}"
    with mq.Admin(kafka.servers) as admin:
        admin.create_topic(name, partitions=4)
    with mq.Producer(kafka.servers, compression="lz4") as producer:
        for number in range(3):
            for timestamp in (100, 300, 200):
                producer.send(name, bytes(500), partition=number, timestamp=timestamp)
    return name


@pytest.mark.parametrize("version", [1, 2, 5])
def test_each_partition_is_asked_its_own_question(kafka, topic, version):
    with RawClient(kafka.kafka_address(1)) as client:

        def ask(*times):
            return list_offsets(client, topic, times, version)

        assert ask((0, EARLIEST), (1, LATEST), (3, LATEST)) == [(0, -1), (3, -1), (0, -1)]
        assert ask((0, 0), (1, 101), (2, 301), (3, 0)) == [(0, 100), (1, 300), (-1, -1), (-1, -1)]
        assert ask((0, 0), (0, 1), (1, -3), (9, 0)) == [
            *["invalid_request"] * 2,
            "unsupported_version",
            "unknown_topic_or_partition",
        ]


def test_a_reader_of_committed_records_is_told_of_nothing_in_an_open_transaction(kafka, topic):
    producer = mq.Producer(kafka.servers, transactional_id=topic)
    with RawClient(kafka.kafka_address(1)) as client, producer, producer.transaction():
        producer.send(topic, bytes(100_000), partition=0, timestamp=400).result()
        for isolation, expected in enumerate([[(4, -1), (3, 400)], [(3, -1), (-1, -1)]]):
            told = [
                list_offsets(client, topic, [(0, at)], isolation=isolation)[0]
                for at in (LATEST, 400)
            ]
            assert told == expected
            response = client.ask(fetch_request(topic, {0: 0}, isolation_level=isolation))
            assert len(values_in(response)[0]) == 4 - isolation
            found = partitions_in(response)[0]
            assert (found.last_stable_offset, found.high_watermark) == (3, 4)


def test_a_restarted_leader_shows_nothing_that_is_not_committed_and_names_no_end(tmp_path):
    with Cluster(nodes=2, kafka=True, directory=tmp_path) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("t", partitions=1, replicas=2)
            leader = admin.describe_topic("t").partitions[0].leader
        with mq.Producer(cluster.servers) as producer:
            producer.send("t", bytes(50_000))
        cluster.stop(3 - leader)
        with mq.Producer(cluster.servers, acks=1) as producer:
            producer.send("t", b"x" * 50_000)
        cluster.stop(leader)
        cluster.start(leader)

        with RawClient(cluster.kafka_address(leader)) as client:
            eventually(lambda: values_in(client.ask(fetch_request("t", {0: 0}))))
            assert values_in(client.ask(fetch_request("t", {0: 0}))) == {0: [bytes(50_000)]}
            codes = [codes_in(client.ask(fetch_request("t", {0: at})))[0] for at in (2, 3)]
            assert codes == ["none", "offset_out_of_range"]
            assert list_offsets(client, "t", [(0, LATEST)]) == ["offset_not_available"]
            assert list_offsets(client, "t", [(0, LATEST)], 4) == ["leader_not_available"]
            behind = fetch_request("t", {0: 0}, epoch=0)
            assert codes_in(client.ask(behind)) == {0: "fenced_leader_epoch"}

            cluster.start(3 - leader)
            eventually(lambda: list_offsets(client, "t", [(0, LATEST)]) == [(2, -1)])
            with mq.Producer(cluster.servers) as producer:
                producer.send("t", b"later")
            (batch,) = headers(partitions_in(client.ask(fetch_request("t", {0: 2})))[0].records)
            now = batch.leader_epoch
            assert end_of_epoch(client, "t", now - 1)[1] == 2
            assert end_of_epoch(client, "t", now) == (now, 3)
            assert end_of_epoch(client, "t", now + 1) == (-1, -1)
        with RawClient(cluster.kafka_address(3 - leader)) as client:
            assert codes_in(client.ask(fetch_request("t", {0: 0}))) == {0: "not_leader_or_follower"}
