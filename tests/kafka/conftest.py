"""Clusters with the Kafka listener, shared by all the tests of a worker. Do not harm them."""

import pytest

from mq.testing import Cluster


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """One node with two shards."""
    with Cluster(shards=2, kafka=True, directory=tmp_path_factory.mktemp("kafka")) as shared:
        yield shared


@pytest.fixture(scope="session")
def kafka3(tmp_path_factory):
    with Cluster(nodes=3, kafka=True, directory=tmp_path_factory.mktemp("kafka3")) as shared:
        yield shared
