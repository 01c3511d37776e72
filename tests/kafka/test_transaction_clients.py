"""Real Kafka clients in transactions: a pipeline with an abort, fencing, and a timeout."""

import asyncio
from contextlib import closing
from threading import Thread
from uuid import uuid4

import aiokafka
import confluent_kafka
import kafka as kafka_python
import pytest

import mq
from mq.testing import Cluster
from tests.kafka.producing import new_topic, values_of
from tests.waiting import eventually

PATIENCE_SECONDS = 60
OUTCOMES = (False, True, True, False)
"""The transaction at each index writes that index, and commits the offset after it."""


def confluent_producer(cluster, name, **settings):
    given = {"bootstrap.servers": cluster.kafka_servers, "transactional.id": name, **settings}
    producer = confluent_kafka.Producer(given)
    producer.init_transactions(PATIENCE_SECONDS)
    return producer


def with_confluent(cluster, topic, name):
    producer = confluent_producer(cluster, name)
    producer.list_topics(topic)
    settings = {"bootstrap.servers": cluster.kafka_servers, "group.id": name}
    with closing(confluent_kafka.Consumer(settings)) as consumer:
        for index, commit in enumerate(OUTCOMES):
            producer.begin_transaction()
            producer.produce(topic, b"%d" % index)
            producer.flush()
            offsets = [confluent_kafka.TopicPartition(topic, 0, index + 1)]
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
            (producer.commit_transaction if commit else producer.abort_transaction)()


def with_kafka_python(cluster, topic, name):
    settings = {"bootstrap_servers": cluster.kafka_servers, "transactional_id": name}
    with closing(kafka_python.KafkaProducer(**settings)) as producer:
        producer.init_transactions()
        for index, commit in enumerate(OUTCOMES):
            producer.begin_transaction()
            producer.send(topic, b"%d" % index).get(PATIENCE_SECONDS)
            offset = kafka_python.OffsetAndMetadata(index + 1, "", -1)
            producer.send_offsets_to_transaction(
                {kafka_python.TopicPartition(topic, 0): offset}, name
            )
            (producer.commit_transaction if commit else producer.abort_transaction)()


def with_aiokafka(cluster, topic, name):
    async def run():
        settings = {"bootstrap_servers": cluster.kafka_servers, "transactional_id": name}
        async with aiokafka.AIOKafkaProducer(**settings) as producer:
            for index, commit in enumerate(OUTCOMES):
                await producer.begin_transaction()
                await producer.send_and_wait(topic, b"%d" % index)
                offsets = {aiokafka.TopicPartition(topic, 0): index + 1}
                await producer.send_offsets_to_transaction(offsets, name)
                await (producer.commit_transaction if commit else producer.abort_transaction)()

    asyncio.run(run())


@pytest.mark.parametrize("transact", [with_confluent, with_kafka_python, with_aiokafka])
def test_records_and_offsets_are_committed_or_aborted_together(kafka, transact):
    topic, name = new_topic(kafka), uuid4().hex
    transact(kafka, topic, name)
    assert values_of(kafka, topic) == [b"1", b"2"]
    with mq.Admin(kafka.servers) as admin:
        assert [each.committed for each in admin.describe_group(name).partitions] == [3]


def begun(producer, topic, value):
    producer.list_topics(topic)
    producer.begin_transaction()
    producer.produce(topic, value)
    producer.flush()
    return producer


def test_a_kafka_producer_and_a_native_one_fence_each_other(kafka):
    topic, name = new_topic(kafka), uuid4().hex
    first = begun(confluent_producer(kafka, name), topic, b"first")
    with mq.Producer(kafka.servers, transactional_id=name) as second:  # noqa: SIM117
        with pytest.raises(mq.Fenced), second.transaction():  # noqa: PT012
            second.send(topic, b"second").result()
            third = confluent_producer(kafka, name)
    with pytest.raises(confluent_kafka.KafkaException, match="FENCED"):
        first.commit_transaction()
    begun(third, topic, b"third").commit_transaction()
    assert values_of(kafka, topic) == [b"third"]


def test_a_transaction_that_outstays_its_timeout_cannot_commit(kafka):
    topic, name = new_topic(kafka), uuid4().hex
    slow = begun(
        confluent_producer(kafka, name, **{"transaction.timeout.ms": 1000}), topic, b"slow"
    )
    with mq.Admin(kafka.servers) as admin:
        eventually(lambda: not admin.list_transactions(name))
    with pytest.raises(confluent_kafka.KafkaException):
        slow.commit_transaction()
    begun(confluent_producer(kafka, name), topic, b"next").commit_transaction()
    assert values_of(kafka, topic) == [b"next"]


def test_librdkafka_brings_offsets_after_the_coordinators_death(tmp_path):
    """It would wait for ever if the dead node left the list of brokers at once."""
    with Cluster(nodes=3, kafka=True, directory=tmp_path) as cluster:
        topic, producer = new_topic(cluster, 3), confluent_producer(cluster, "name")
        settings = {"bootstrap.servers": cluster.kafka_servers, "group.id": "name"}
        with closing(confluent_kafka.Consumer(settings)) as consumer:
            group = consumer.consumer_group_metadata()
        offsets = [confluent_kafka.TopicPartition(topic, 0, 1)]
        begun(producer, topic, b"a").send_offsets_to_transaction(offsets, group)
        with mq.Admin(cluster.servers) as admin:
            cluster.kill(admin.describe_cluster().coordinator)
        for partition in range(3):  # By these it learns of the death.
            producer.produce(topic, b"b", partition=partition)
        producer.flush()
        # The call ignores its timeout, so the test must be able to end without it.
        sending = Thread(target=producer.send_offsets_to_transaction, args=(offsets, group))
        sending.daemon = True
        sending.start()
        eventually(lambda: not sending.is_alive())
        producer.commit_transaction(PATIENCE_SECONDS)
        assert sorted(values_of(cluster, topic)) == [b"a", b"b", b"b", b"b"]
