"""Clusters with the Kafka listener, shared by all the tests of a worker. Do not harm them."""

import pytest

from mq.testing import Cluster
from tests.kafka.certificates import Authority


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """One node with two shards."""
    with Cluster(shards=2, kafka=True, directory=tmp_path_factory.mktemp("kafka")) as shared:
        yield shared


@pytest.fixture(scope="session")
def kafka3(tmp_path_factory):
    with Cluster(nodes=3, kafka=True, directory=tmp_path_factory.mktemp("kafka3")) as shared:
        yield shared


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def node_identity(authority):
    return authority.issue("/CN=node")


@pytest.fixture(scope="session")
def kafka_tls(tmp_path_factory, node_identity):
    """Two secured nodes, which admit the certificates of `authority`."""
    folder, config = tmp_path_factory.mktemp("kafka-tls"), node_identity.settings()
    with Cluster(nodes=2, config=config, kafka=True, secure=True, directory=folder) as shared:
        yield shared
