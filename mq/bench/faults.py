"""Harm done on purpose to a temporary cluster under load, and the changes that a run sees."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from msgspec import Struct

from mq import Admin, PartitionDescription
from mq.bench.settings import Fault, Settings
from mq.bench.target import Target
from mq.protocol.errors import Error

_REJOIN_SECONDS = 60.0


class ClusterChanges(Struct, frozen=True):
    """Changes to the topic's partitions, as seen by looking once a second."""

    leader_changes: int
    isr_changes: int


class ClusterWatcher:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._last = _placement(target.admin, target.topic)
        self.seen = ClusterChanges(0, 0)

    def sample(self) -> None:
        latest = _placement(self._target.admin, self._target.topic)
        pairs = list(zip(self._last, latest, strict=True))
        self._last = latest
        self.seen = ClusterChanges(
            self.seen.leader_changes + sum(old.leader != new.leader for old, new in pairs),
            self.seen.isr_changes + sum(set(old.isr) != set(new.isr) for old, new in pairs),
        )


@contextmanager
def injecting(settings: Settings, target: Target) -> Iterator[Callable[[], bool]]:
    """Begin the fault, if there is one, a quarter into the run. Yields whether it is over."""
    cancelled = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        injection = thread.submit(_inject, settings, target, cancelled)
        try:
            yield injection.done
        finally:
            cancelled.set()
    injection.result()


def _inject(settings: Settings, target: Target, cancelled: threading.Event) -> None:
    cluster = target.cluster
    if not (settings.fault and cluster) or cancelled.wait(settings.duration_seconds / 4):
        return
    with Admin(target.servers, credentials=target.credentials) as admin:
        if settings.fault is Fault.KILL_LEADER:
            first = _placement(admin, target.topic)[0]
            cluster.kill(first.leader or first.replicas[0])
            return
        for node_id in cluster.ids:
            cluster.stop(node_id)
            cluster.start(node_id)
            deadline = time.monotonic() + _REJOIN_SECONDS
            while any(len(p.isr) < len(p.replicas) for p in _placement(admin, target.topic)):
                if time.monotonic() > deadline:
                    raise Error(f"Node {node_id} did not catch up after its restart.")
                if cancelled.wait(0.1):
                    return


def _placement(admin: Admin, topic: str) -> list[PartitionDescription]:
    """This asks no leader, so it answers during a failover too."""
    return [p for t in admin.describe_cluster().topics if t.name == topic for p in t.partitions]
