import pytest

import mq
from tests.client.conftest import admin, new_topic, producer, read
from tests.wire_client import WireClient

__all__ = ["admin", "new_topic", "producer", "read"]


@pytest.fixture
def wire(cluster):
    with WireClient(cluster.servers) as made:
        yield made


@pytest.fixture
def unharmed(cluster, new_topic, read):
    """`unharmed()` checks that the same shard still serves others, by both paths."""
    shard = cluster.processes(1)["shard-0"]

    def check():
        name = new_topic()
        for transport in "tcp", "shm":
            with mq.Producer(cluster.servers, transport=transport) as other:
                other.send(name, transport).result()
        assert [record.value for record in read(name, transport="shm")] == [b"tcp", b"shm"]
        assert cluster.processes(1)["shard-0"] == shard

    return check
