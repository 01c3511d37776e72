"""Topics, their settings and the deletion of records, request by request."""

import uuid
from datetime import timedelta

import pytest
from kio.schema.alter_configs.v1 import request as whole
from kio.schema.create_partitions.v1 import request as growing
from kio.schema.create_topics.v4 import request as creating
from kio.schema.delete_records.v1 import request as purging
from kio.schema.delete_topics.v3.request import DeleteTopicsRequest
from kio.schema.describe_configs.v2.request import DescribeConfigsRequest, DescribeConfigsResource
from kio.schema.errors import ErrorCode
from kio.schema.incremental_alter_configs.v0 import request as incremental

import mq
from tests.kafka.raw import RawClient, coordinator_of, leader_of

TIMEOUT = timedelta(seconds=50)
TOPIC, BROKER, GROUP = 2, 4, 32
SET, DELETE, APPEND, SUBTRACT = range(4)
OWN, DEFAULT = 1, 5


@pytest.fixture
def name():
    return f"admin-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="module")
def admin(kafka3):
    with mq.Admin(kafka3.servers) as native:
        yield native
        for topic in native.list_topics():
            if topic.startswith("admin-"):
                native.delete_topic(topic)


@pytest.fixture(scope="module")
def clients(kafka3, admin):
    """To the nodes that do not coordinate."""
    addresses = {kafka3.kafka_address(id) for id in (1, 2, 3)} - {coordinator_of(kafka3)}
    with RawClient(addresses.pop()) as first, RawClient(addresses.pop()) as second:
        yield first, second


@pytest.fixture
def client(clients):
    return clients[0]


def new(name, partitions=-1, replicas=-1, config=(), nodes=()):
    return creating.CreatableTopic(
        name=name,
        num_partitions=partitions,
        replication_factor=replicas,
        assignments=tuple(
            creating.CreatableReplicaAssignment(partition_index=number, broker_ids=ids)
            for number, ids in dict(nodes).items()
        ),
        configs=tuple(
            creating.CreatableTopicConfig(name=k, value=v) for k, v in dict(config).items()
        ),
    )


def create(client, *topics, timeout=TIMEOUT, **options):
    return client.ask(
        creating.CreateTopicsRequest(topics=topics, timeout=timeout, **options)
    ).topics


def grow(client, name, count, nodes=None, validate_only=False):
    nodes = nodes and tuple(growing.CreatePartitionsAssignment(broker_ids=ids) for ids in nodes)
    topics = (growing.CreatePartitionsTopic(name=name, count=count, assignments=nodes),)
    asked = growing.CreatePartitionsRequest(
        topics=topics, timeout=TIMEOUT, validate_only=validate_only
    )
    return client.ask(asked).results[0].error_code


def describe(client, name, kind=TOPIC, keys=None):
    resource = DescribeConfigsResource(
        resource_type=kind, resource_name=name, configuration_keys=keys
    )
    return client.ask(DescribeConfigsRequest(resources=(resource,), include_synonyms=True)).results[
        0
    ]


def own_settings(client, name):
    return {c.name: c.value for c in describe(client, name).configs if c.config_source == OWN}


def edits(name, *changes, kind=TOPIC, validate_only=False):
    configs = tuple(
        incremental.AlterableConfig(config_operation=operation, name=key, value=value)
        for operation, key, value in changes
    )
    resource = incremental.AlterConfigsResource(
        resource_type=kind, resource_name=name, configs=configs
    )
    return incremental.IncrementalAlterConfigsRequest(
        resources=(resource,), validate_only=validate_only
    )


def edit(client, *arguments, **options):
    return client.ask(edits(*arguments, **options)).responses[0].error_code


def replace_settings(client, name, config):
    configs = tuple(whole.AlterableConfig(name=key, value=value) for key, value in config.items())
    resource = whole.AlterConfigsResource(resource_type=TOPIC, resource_name=name, configs=configs)
    asked = whole.AlterConfigsRequest(resources=(resource,), validate_only=False)
    return client.ask(asked).responses[0].error_code


def purge(client, name, offset, partition=0):
    partitions = (purging.DeleteRecordsPartition(partition_index=partition, offset=offset),)
    topics = (purging.DeleteRecordsTopic(name=name, partitions=partitions),)
    (topic,) = client.ask(purging.DeleteRecordsRequest(topics=topics, timeout=TIMEOUT)).topics
    return topic.partitions[0].error_code or topic.partitions[0].low_watermark


def test_a_topic_is_created_and_deleted_through_any_node(client, admin, name):
    assert not create(client, new(name), validate_only=True)[0].error_code
    assert name not in admin.list_topics()
    assert not create(client, new(name), timeout=timedelta())[0].error_code
    assert [len(each.replicas) for each in admin.describe_topic(name).partitions] == [3]
    for validate_only in (True, False):
        (result,) = create(client, new(name), validate_only=validate_only)
        assert result.error_code is ErrorCode.topic_already_exists

    asked = DeleteTopicsRequest(topic_names=(name, "admin-none"), timeout=TIMEOUT)
    codes = [each.error_code for each in client.ask(asked).responses]
    assert codes == [ErrorCode.none, ErrorCode.unknown_topic_or_partition]
    assert name not in admin.list_topics()


def test_each_topic_of_a_request_has_its_own_outcome(client, admin, name):
    cases = [
        (new(name), "none", ""),
        (new("admin-twice"), "invalid_request", "more than once"),
        (new("a b"), "invalid_topic_exception", "not a topic name"),
        (new("__mine"), "invalid_topic_exception", "kept for mq"),
        (new("admin-a", 0), "invalid_partitions", "1 to 10,000"),
        (new("admin-b", 1, 4), "invalid_replication_factor", "the cluster has 3"),
        (new("admin-c", 1, 1, nodes={0: (1,)}), "invalid_request", "either"),
        (new("admin-d", nodes={1: (1,)}), "invalid_replica_assignment", "from 0"),
        (new("admin-e", nodes={0: (1, 1)}), "invalid_replica_assignment", "different"),
        (new("admin-f", nodes={0: (1,), 1: (1, 2)}), "invalid_replica_assignment", "different"),
        (new("admin-g", nodes={0: (9,)}), "invalid_replica_assignment", "Node 9"),
        (new("admin-h", nodes={0: ()}), "invalid_replica_assignment", "different"),
        (new("admin-i", config={"flush.ms": "5"}), "invalid_config", "flush.ms"),
        (new("admin-j", config={"compression.type": "gzip"}), "invalid_config", "=producer"),
        (new("admin-k", config={"retention.ms": None}), "invalid_config", "needs a value"),
        (new("admin-l", config={"retention.ms": "\x1b" * 32_000}), "invalid_config", "retention"),
    ]
    before = set(admin.list_topics())
    results = create(client, *(topic for topic, *_ in cases), new("admin-twice"))
    for (topic, code, words), result in zip(cases, results, strict=True):
        assert (result.name, result.error_code.name) == (topic.name, code)
        assert words in (result.error_message or "")
    assert {topic for topic in admin.list_topics() if topic not in before} == {name}


def test_partitions_are_added_and_go_where_they_are_assigned(client, admin, name):
    create(client, new(name, nodes={1: (1, 3), 0: (3, 2)}))
    assert grow(client, name, 9, validate_only=True) is ErrorCode.none
    assert grow(client, name, 2) is grow(client, name, 1) is ErrorCode.invalid_partitions
    assert grow(client, name, 4, [(2, 1)]) is ErrorCode.invalid_replica_assignment
    assert grow(client, name, 3, [(2,)]) is ErrorCode.invalid_replica_assignment
    assert grow(client, name, 3, [(2, 1)]) is grow(client, name, 4) is ErrorCode.none
    *placed, _ = admin.describe_topic(name).partitions
    assert [tuple(each.replicas) for each in placed] == [(3, 2), (1, 3), (2, 1)]


@pytest.mark.parametrize(
    "config",
    [
        {"segment.bytes": "52428800", "retention.ms": "-1"},
        {"cleanup.policy": "compact,delete", "retention.ms": str((1 << 63) - 1)},
        {"cleanup.policy": "compact", "min.compaction.lag.ms": "86460000"},
        {"cleanup.policy": "compact", "max.compaction.lag.ms": "60000"},
    ],
    ids=["repartition", "windowed", "versioned", "prompt"],
)
def test_the_topics_of_kafka_streams_read_back_as_they_were_given(client, name, config):
    create(client, new(name, config=config | {"message.timestamp.type": "CreateTime"}))
    assert own_settings(client, name) == config


def test_settings_are_shown_with_their_sources_and_can_all_be_written_back(client, name):
    create(client, new(name, config={"retention.ms": "1h"}))
    shown = {each.name: each for each in describe(client, name).configs}
    assert [(s.name, s.value, s.source) for s in shown["retention.ms"].synonyms] == [
        ("retention.ms", "3600000", OWN),
        ("log.retention.ms", "604800000", DEFAULT),
    ]
    values = {key: each.value for key, each in shown.items()}
    assert (values["min.insync.replicas"], values["retention.bytes"]) == ("2", "-1")
    assert replace_settings(client, name, values) is ErrorCode.none
    assert {each.name: each.value for each in describe(client, name).configs} == values
    assert replace_settings(client, name, {"segment.ms": "5"}) is ErrorCode.none
    assert own_settings(client, name) == {"segment.ms": "5"}


def test_a_broker_shows_its_settings_and_changes_none(client):
    shown = describe(client, "2", BROKER, ("node.id", "default.replication.factor", "other"))
    assert [(each.value, each.read_only) for each in shown.configs] == [("3", True), ("2", True)]
    assert describe(client, "", BROKER).configs == ()
    for refused in (describe(client, "9", BROKER), describe(client, "g", GROUP)):
        assert refused.error_code is ErrorCode.invalid_request
    assert edit(client, "2", (SET, "log.roll.ms", "1"), kind=BROKER) is ErrorCode.invalid_request
    assert describe(client, "admin-none").error_code is ErrorCode.unknown_topic_or_partition


def test_edits_apply_together_or_not_at_all(client, name):
    create(client, new(name, config={"segment.ms": "5"}))
    good = (SET, "retention.ms", "7"), (DELETE, "segment.ms", None)
    for bad, code in [
        ((SET, "preallocate", "true"), ErrorCode.invalid_config),
        ((APPEND, "segment.bytes", "1"), ErrorCode.invalid_config),
        ((SUBTRACT, "cleanup.policy", "delete"), ErrorCode.invalid_config),
        ((SUBTRACT, "cleanup.policy", "compacted"), ErrorCode.invalid_config),
        ((SET, "segment.ms", "9"), ErrorCode.invalid_request),
        ((7, "segment.bytes", "1"), ErrorCode.invalid_request),
    ]:
        assert edit(client, name, *good, bad) is code
    assert edit(client, name, *good, validate_only=True) is ErrorCode.none
    assert own_settings(client, name) == {"segment.ms": "5"}
    assert edit(client, name, *good, (APPEND, "cleanup.policy", "compact")) is ErrorCode.none
    assert own_settings(client, name) == {"retention.ms": "7", "cleanup.policy": "compact,delete"}


def test_of_two_edits_at_once_the_later_sees_the_earlier(clients, name):
    create(clients[0], new(name, config={"cleanup.policy": "compact,delete"}))
    for client, policy in zip(clients, ("compact", "delete"), strict=True):
        client.send(edits(name, (SUBTRACT, "cleanup.policy", policy)))
    codes = {client.receive().responses[0].error_code for client in clients}
    assert codes == {ErrorCode.none, ErrorCode.invalid_config}


def test_deleted_records_are_gone_for_native_readers_too(kafka3, admin, name):
    admin.create_topic(name)
    with mq.Producer(kafka3.servers) as producer:
        producer.send_many(name, [b"a", b"b", b"c"])
    leader = leader_of(kafka3, name)
    follower = next(a for id in (1, 2) if (a := kafka3.kafka_address(id)) != leader)
    with RawClient(leader) as client, RawClient(follower) as astray:
        assert purge(astray, name, 1) is ErrorCode.not_leader_or_follower
        assert purge(client, name, 1, partition=1) is ErrorCode.unknown_topic_or_partition
        assert purge(client, name, 4) is purge(client, name, -2) is ErrorCode.offset_out_of_range
        assert purge(client, name, 2) == 2
        with mq.Consumer(kafka3.servers, name, until="end") as consumer:
            assert [record.value for record in consumer] == [b"c"]
        assert purge(client, name, -1) == admin.describe_topic(name).partitions[0].start_offset == 3
        admin.alter_topic(name, {"cleanup.policy": "compact"})
        assert purge(client, name, 3) is ErrorCode.policy_violation
