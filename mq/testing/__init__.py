"""Real clusters on this machine, for tests."""

from mq.testing.cluster import Cluster

__all__ = ["Cluster"]
