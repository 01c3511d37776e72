"""Adding partitions to a topic that Kafka's clients use."""

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient, NewPartitions

import mq
from tests.cli.running import Mq
from tests.waiting import eventually


@pytest.fixture
def admin(kafka):
    with mq.Admin(kafka.servers) as made:
        yield made


@pytest.fixture
def name(admin, topic):
    admin.create_topic(made := topic())
    return made


def kafka_consumer(kafka, group):
    return confluent_kafka.Consumer({"bootstrap.servers": kafka.kafka_servers, "group.id": group})


def write(kafka, name):
    producer = confluent_kafka.Producer({"bootstrap.servers": kafka.kafka_servers})
    producer.produce(name, b"value", b"key")
    assert producer.flush(30) == 0


def read(kafka, name):
    with mq.Producer(kafka.servers) as producer:
        producer.send(name, b"value")
    consumer = kafka_consumer(kafka, f"{name}-unused")
    consumer.assign([confluent_kafka.TopicPartition(name, 0, 0)])
    eventually(lambda: consumer.poll(0.1))
    consumer.close()


def commit(kafka, name):
    consumer = kafka_consumer(kafka, name)
    consumer.commit(offsets=[confluent_kafka.TopicPartition(name, 0, 0)], asynchronous=False)
    consumer.close()


@pytest.mark.parametrize("use", [write, read, commit])
def test_the_command_asks_first_if_they_have_used_it(kafka, admin, name, use):
    use(kafka, name)
    command = "topic", "add-partitions", name, "-p", 2
    assert "Kafka clients have been using" in Mq(kafka.servers)(*command).refusal(2)
    assert len(admin.describe_topic(name).partitions) == 1
    if use is write:
        assert Mq(kafka.servers)(*command, "--yes").code == 0
        assert len(admin.describe_topic(name).partitions) == 2


def test_a_kafka_consumer_reads_a_new_partition_without_waiting_for_its_parent(kafka, admin, name):
    with mq.Producer(kafka.servers) as producer:
        producer.send(name, b"old").result()
        admin.add_partitions(name, 2)
        producer.send(name, b"new", partition=1)
    assert not admin.describe_topic(name).has_kafka_clients
    consumer = kafka_consumer(kafka, name)
    consumer.assign([confluent_kafka.TopicPartition(name, 1, 0)])
    assert consumer.poll(30).value() == b"new"
    consumer.close()


def test_a_compacted_topic_with_records_does_not_grow(kafka, admin, name):
    admin.alter_topic(name, {"cleanup.policy": "compact"})
    write(kafka, name)
    client = AdminClient({"bootstrap.servers": kafka.kafka_servers})
    (grown,) = client.create_partitions([NewPartitions(name, 2)]).values()
    with pytest.raises(confluent_kafka.KafkaException, match=r"INVALID_PARTITIONS.*Create a topic"):
        grown.result()
    assert len(admin.describe_topic(name).partitions) == 1
