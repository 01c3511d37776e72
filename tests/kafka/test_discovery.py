"""ApiVersions, Metadata and FindCoordinator: what a client asks before anything else."""

import os
import signal
from importlib import import_module

import pytest
from kio.index import load_request_schema
from kio.schema.api_versions import v0 as versions_v0
from kio.schema.errors import ErrorCode
from kio.schema.find_coordinator.v2 import FindCoordinatorRequest
from kio.schema.sasl_handshake.v1 import SaslHandshakeRequest
from kio.serial import entity_reader

import mq
from mq.kafka.decoding import blanks
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.kafka.raw import RawClient, coordinator_of
from tests.waiting import eventually


def blank(key, version, **fields):
    schema = load_request_schema(key, version)
    return schema(**blanks(schema) | {k: v for k, v in fields.items() if k in blanks(schema)})


def metadata(client, names, version=8, **fields):
    topic = import_module(f"kio.schema.metadata.v{version}.request").MetadataRequestTopic
    topics = None if names is None else tuple(topic(name=name) for name in names)
    return client.ask(blank(3, version, topics=topics, **fields))


@pytest.fixture
def client(kafka):
    with RawClient(kafka.kafka_servers) as connected:
        yield connected


@pytest.fixture
def admin(kafka):
    with mq.Admin(kafka.servers) as connected:
        yield connected


@pytest.mark.parametrize("version", range(5))
def test_api_versions_lists_what_is_served(client, version):
    listed = client.ask(blank(18, version)).api_keys
    ranges = {api.api_key: (api.min_version, api.max_version) for api in listed}
    assert (ranges[18], ranges[3], ranges[10]) == ((0, 4), (0, 8), (0, 2))


def test_a_later_api_versions_is_refused_in_version_0_with_the_list(client):
    client.send_body(18, 99, b"anything", flexible=True)
    response, _ = entity_reader(versions_v0.ApiVersionsResponse)(client.receive_frame(), 0)
    assert response.error_code is ErrorCode.unsupported_version
    assert response.api_keys == client.ask(versions_v0.ApiVersionsRequest()).api_keys


def test_every_listed_version_of_a_control_api_answers_a_blank_request(client):
    for api in client.ask(blank(18, 0)).api_keys:
        if api.api_key > 2:
            for version in range(api.min_version, api.max_version + 1):
                response = client.ask(blank(api.api_key, version))
                assert getattr(response, "error_code", None) is not ErrorCode.unsupported_version


def test_what_is_not_served_gets_the_protocols_error_where_it_has_one(client):
    for request in SaslHandshakeRequest(mechanism="PLAIN"), blank(10, 3):
        assert client.ask(request).error_code is ErrorCode.unsupported_version


@pytest.mark.parametrize("version", range(9))
def test_metadata_describes_topics_and_creates_none(kafka, client, admin, topic, version):
    known, unknown = topic(), topic()
    admin.create_topic(known, partitions=2)
    response = metadata(client, [known, unknown, "no spaces", known], version)
    assert [f"{each.host}:{each.port}" for each in response.brokers] == [kafka.kafka_servers]
    assert [(each.name, each.error_code) for each in response.topics] == [
        (known, ErrorCode.none),
        (unknown, ErrorCode.unknown_topic_or_partition),
        ("no spaces", ErrorCode.invalid_topic_exception),
    ]
    assert [
        (each.partition_index, each.leader_id, each.replica_nodes, each.isr_nodes)
        for each in response.topics[0].partitions
    ] == [(0, 1, (1,), (1,)), (1, 1, (1,), (1,))]
    if version >= 2:
        assert (response.cluster_id, response.controller_id) == (admin.describe_cluster().id, 1)
    listed = [each.name for each in metadata(client, None if version else [], version).topics]
    assert known in listed
    assert unknown not in listed


def test_metadata_follows_changes(client, admin, topic):
    admin.create_topic(name := topic())
    assert len(metadata(client, [name]).topics[0].partitions) == 1
    admin.add_partitions(name, 150)
    described = metadata(client, [name, "after"]).topics
    assert [len(each.partitions) for each in described] == [150, 0]
    admin.delete_topic(name)
    assert metadata(client, [name]).topics[0].error_code is ErrorCode.unknown_topic_or_partition


def test_authorized_operations_are_told_when_asked_for(client, admin, topic):
    admin.create_topic(name := topic())
    assert metadata(client, [name]).topics[0].topic_authorized_operations == -(2**31)
    response = metadata(client, [name], include_topic_authorized_operations=True)
    assert response.topics[0].topic_authorized_operations == 0b1101_1111_1000


@pytest.mark.parametrize("key_type", [0, 1])
def test_every_node_names_the_active_coordinator(kafka3, key_type):
    for node_id in kafka3.ids:
        with RawClient(kafka3.kafka_address(node_id)) as client:
            found = client.ask(FindCoordinatorRequest(key="any", key_type=key_type))
        assert f"{found.host}:{found.port}" == coordinator_of(kafka3)


def test_only_groups_and_transactions_have_a_coordinator(client):
    found = client.ask(FindCoordinatorRequest(key="any", key_type=2))
    assert found.error_code is ErrorCode.invalid_request


def test_a_node_without_the_listener_is_no_broker_and_a_dead_listener_comes_back(tmp_path):
    def has_no_leader(code):
        with RawClient(cluster.kafka_servers) as client:
            response = metadata(client, ["orders"])
        partitions = {
            (each.error_code, each.leader_id, each.offline_replicas)
            for each in response.topics[0].partitions
        }
        brokers = [each.node_id for each in response.brokers]
        expected = {(ErrorCode.none, 1, ()), (code, -1, (2,))}
        return (brokers, response.controller_id, partitions) == ([1], 1, expected)

    without = {2: {"kafka_listen": None}}
    with Cluster(nodes=2, kafka=True, node_config=without, directory=tmp_path) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("orders", partitions=2, replicas=1)
            addresses = [node.kafka_address for node in admin.describe_cluster().nodes]
        assert addresses == [cluster.kafka_servers, None]
        assert "kafka" not in cluster.processes(2)
        assert has_no_leader(ErrorCode.listener_not_found)
        assert "Node 2 has no Kafka listener" in cluster.log(1)

        before = cluster.processes(1)
        os.kill(before["kafka"], signal.SIGKILL)
        eventually(lambda: cluster.processes(1).get("router", before["router"]) != before["router"])
        assert cluster.stop(2) == 0
        eventually(lambda: has_no_leader(ErrorCode.leader_not_available))
        assert cluster.stop(1) == 0


def test_top_finds_the_listener(kafka):
    (node,) = Mq(kafka.servers)("top", "-i", "200ms", "--json").json()["nodes"]
    assert node["load"]["kafka_cpu_cores"] >= 0
