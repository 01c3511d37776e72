"""The pytest plugin. pytest loads it wherever mq is installed, so it imports next to nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mq.testing.cluster import Cluster


@pytest.fixture
def mq_cluster(monkeypatch: pytest.MonkeyPatch) -> Iterator["Cluster"]:
    """A fresh mq cluster of one node. $MQ_SERVERS points at it, so clients need no `servers`."""
    from mq.testing.cluster import Cluster

    with Cluster() as cluster:
        monkeypatch.setenv("MQ_SERVERS", cluster.servers)
        monkeypatch.delenv("MQ_CREDENTIALS", raising=False)
        yield cluster
