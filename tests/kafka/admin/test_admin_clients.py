"""The admin clients of the three Python libraries, each on its defaults."""

import asyncio
from contextlib import AsyncExitStack

import aiokafka.admin
import confluent_kafka
import confluent_kafka.admin
import kafka.admin as kafka_python
import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from kafka import TopicPartition, errors

import mq


def fill(cluster, name):
    with mq.Producer(cluster.servers) as producer:
        for value in (b"a", b"b", b"c"):
            producer.send(name, value, partition=0)


def check(cluster, name):
    with mq.Admin(cluster.servers) as admin:
        topic = admin.describe_topic(name)
    assert [each.start_offset for each in topic.partitions] == [2, 0]
    assert topic.config["segment.ms"] == 90_000


def check_gone(cluster, name):
    with mq.Admin(cluster.servers) as admin:
        assert name not in admin.list_topics()


def test_confluent_kafka(kafka):
    api, name = confluent_kafka.admin, "admin-confluent"
    admin = api.AdminClient({"bootstrap.servers": kafka.kafka_servers})

    def result(futures):
        (future,) = futures.values()
        return future.result()

    result(admin.create_topics([api.NewTopic(name, config={"retention.ms": "3600000"})]))
    with pytest.raises(confluent_kafka.KafkaException, match="TOPIC_ALREADY_EXISTS"):
        result(admin.create_topics([api.NewTopic(name)]))
    result(admin.create_partitions([api.NewPartitions(name, 2)]))
    entry = api.ConfigEntry("segment.ms", "90000", incremental_operation=api.AlterConfigOpType.SET)
    edited = api.ConfigResource("topic", name, incremental_configs=[entry])
    result(admin.incremental_alter_configs([edited]))
    shown = result(admin.describe_configs([api.ConfigResource("topic", name)]))
    assert {key for key, each in shown.items() if not each.is_default} == {
        "retention.ms",
        "segment.ms",
    }
    assert (
        result(admin.describe_configs([api.ConfigResource("broker", "1")]))["node.id"].value == "1"
    )
    assert admin.describe_cluster().result().controller.id == 1
    fill(kafka, name)
    deleted = result(admin.delete_records([confluent_kafka.TopicPartition(name, 0, 2)]))
    assert deleted.low_watermark == 2
    check(kafka, name)
    result(admin.delete_topics([name]))
    check_gone(kafka, name)


def test_kafka_python(kafka):
    api, name = kafka_python, "admin-kafka-python"
    with api.KafkaAdminClient(bootstrap_servers=kafka.kafka_servers) as admin:
        admin.create_topics([name])
        with pytest.raises(errors.TopicAlreadyExistsError):
            admin.create_topics([name])
        admin.create_partitions({name: 2})
        admin.alter_configs([api.ConfigResource("topic", name, {"segment.ms": "90000"})])
        shown = admin.describe_configs([api.ConfigResource("topic", name)])["topic"][name]
        assert {key: each["value"] for key, each in shown.items()} == {"segment.ms": "90000"}
        assert len(admin.describe_cluster()["brokers"]) == 1
        fill(kafka, name)
        admin.delete_records({TopicPartition(name, 0): 2})
        check(kafka, name)
        admin.delete_topics([name])
    check_gone(kafka, name)


def test_aiokafka(kafka):
    api, name = aiokafka.admin, "admin-aiokafka"

    async def administer():
        admin = api.AIOKafkaAdminClient(bootstrap_servers=kafka.kafka_servers)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(admin.close)
            await admin.start()
            await admin.create_topics([api.NewTopic(name, 1, 1)])
            await admin.create_partitions({name: api.NewPartitions(2)})
            resource = ConfigResource(ConfigResourceType.TOPIC, name, {"segment.ms": "90000"})
            await admin.alter_configs([resource])
            (shown,) = await admin.describe_configs([resource])
            assert [entry[:2] for entry in shown.resources[0][4]] == [("segment.ms", "90000")]
            fill(kafka, name)
            await admin.delete_records({aiokafka.TopicPartition(name, 0): api.RecordsToDelete(2)})
            check(kafka, name)
            await admin.delete_topics([name])

    asyncio.run(administer())
    check_gone(kafka, name)
