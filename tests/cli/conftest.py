import pytest

from mq import Admin, Consumer
from tests.cli.running import Mq


@pytest.fixture
def mq(cluster):
    return Mq(cluster.servers)


@pytest.fixture
def admin(cluster):
    with Admin(cluster.servers) as admin:
        yield admin


@pytest.fixture
def new_topic(admin, topic):
    def create(partitions=1, config=None):
        admin.create_topic(name := topic(), partitions, config=config)
        return name

    return create


@pytest.fixture
def records_of(cluster):
    def read(name):
        with Consumer(cluster.servers, name, until="end") as consumer:
            return list(consumer)

    return read
