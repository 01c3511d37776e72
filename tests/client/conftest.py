import os
import zlib

import pytest

import mq


@pytest.fixture(autouse=True)
def either_transport(request, monkeypatch):
    """Half of the tests take each path, always the same half, unless $MQ_TRANSPORT names one."""
    if not os.environ.get("MQ_TRANSPORT"):
        half = zlib.crc32(request.node.name.encode()) % 2
        monkeypatch.setenv("MQ_TRANSPORT", ("tcp", "shm")[half])


@pytest.fixture
def admin(cluster):
    with mq.Admin(cluster.servers) as made:
        yield made


@pytest.fixture
def producer(cluster):
    with mq.Producer(cluster.servers) as made:
        yield made


@pytest.fixture
def new_topic(admin, topic):
    """`new_topic(partitions=1, config=None)` creates a topic and gives its name."""

    def create(partitions=1, config=None):
        name = topic()
        admin.create_topic(name, partitions, config=config)
        return name

    return create


@pytest.fixture
def read(cluster):
    """`read(name)` gives all the records that a topic has."""

    def read_all(name, **options):
        with mq.Consumer(cluster.servers, name, **{"until": "end"} | options) as consumer:
            return list(consumer)

    return read_all
