"""Real Kafka clients in groups: rebalances, static members, and their administration calls."""

import asyncio
from contextlib import closing
from uuid import uuid4

import aiokafka
import confluent_kafka
import confluent_kafka.admin
import kafka as kafka_python
import pytest

import mq
from tests.waiting import eventually

ALL = {0, 1, 2, 3}


@pytest.fixture
def admin(kafka):
    with mq.Admin(kafka.servers) as connected:
        yield connected


@pytest.fixture
def name(admin):
    """Of a topic, and of the group that reads it."""
    name = f"grouped-{uuid4().hex}"
    admin.create_topic(name, partitions=len(ALL))
    return name


class Confluent:
    def __init__(self, cluster, name, **settings):
        self.revoked, self.held = set(), set()
        given = {"bootstrap.servers": cluster.kafka_servers, "heartbeat.interval.ms": 100}
        self.consumer = confluent_kafka.Consumer({**given, "group.id": name, **settings})
        self.consumer.subscribe([name], on_assign=self._assigned, on_revoke=self._revoked)

    def _assigned(self, _, partitions):
        self.held |= {each.partition for each in partitions}

    def _revoked(self, _, partitions):
        self.revoked |= {each.partition for each in partitions}
        self.held -= {each.partition for each in partitions}

    def close(self):
        self.consumer.close()


def share_evenly(*members):
    def is_even():
        for member in members:
            member.consumer.poll(0)
        return all(len(member.held) == len(ALL) // len(members) for member in members)

    eventually(is_even)
    assert set().union(*(member.held for member in members)) == ALL


@pytest.mark.parametrize(("strategy", "given_up"), [("range", 4), ("cooperative-sticky", 2)])
def test_a_newcomer_takes_its_share_eagerly_or_cooperatively(kafka, name, strategy, given_up):
    settings = {"partition.assignment.strategy": strategy}
    with closing(Confluent(kafka, name, **settings)) as first:
        share_evenly(first)
        with closing(Confluent(kafka, name, **settings)) as second:
            share_evenly(first, second)
            assert len(first.revoked) == given_up
        share_evenly(first)


def test_a_static_member_restarts_and_nobody_else_notices(kafka, name):
    with closing(Confluent(kafka, name)) as other:
        with closing(Confluent(kafka, name, **{"group.instance.id": "a"})) as static:
            share_evenly(other, static)
            other.revoked.clear()
        with closing(Confluent(kafka, name, **{"group.instance.id": "a"})) as successor:
            share_evenly(other, successor)
            assert other.revoked == set()


def test_kafkas_admin_client_shows_a_native_group(kafka, name):
    tool = confluent_kafka.admin.AdminClient({"bootstrap.servers": kafka.kafka_servers})
    with mq.Consumer(kafka.servers, name, group=name) as consumer:

        def described():
            consumer.poll(timeout=0)
            members = tool.describe_consumer_groups([name])[name].result().members
            return [{each.partition for each in m.assignment.topic_partitions} for m in members]

        eventually(lambda: described() == [ALL])
        assert name in [each.group_id for each in tool.list_consumer_groups().result().valid]


def test_kafka_python_commits_and_aiokafka_resumes(kafka, admin, name):
    servers = kafka.kafka_servers
    with closing(kafka_python.KafkaConsumer(name, bootstrap_servers=servers, group_id=name)) as one:
        eventually(lambda: one.poll(50) or one.assignment())
        assert {each.partition for each in admin.describe_group(name).partitions} == ALL
        at = kafka_python.OffsetAndMetadata(0, "note", -1)
        one.commit({kafka_python.TopicPartition(name, 2): at})

    async def resume():
        options = {"bootstrap_servers": servers, "group_id": name, "enable_auto_commit": False}
        async with aiokafka.AIOKafkaConsumer(name, **options) as other:
            assert {each.partition for each in other.assignment()} == ALL
            return await other.committed(aiokafka.TopicPartition(name, 2))

    assert asyncio.run(resume()) == 0
    assert admin.describe_group(name).members == []
