"""The growth workload: keys on a topic that gains partitions, read in their order."""

import mq
from tests.chaos.faults import Fault
from tests.faults.load import PATIENCE_SECONDS, Traffic
from tests.faults.observing import create
from tests.history.history import tag
from tests.history.keys import check_key_order
from tests.waiting import eventually

_KEYS = 50
_MOST_PARTITIONS = 8


def grow(scene):
    scene.workloads["growth"].grow(scene.random)


def grow_and_kill_leader(scene):
    grow(scene)
    with scene.down(scene.leader):
        pass


def grow_without_leader(scene):
    with scene.down(scene.leader):
        grow(scene)


class Growth(Traffic):
    faults = (
        Fault("grow", grow),
        Fault("grow-and-kill-leader", grow_and_kill_leader),
        Fault("grow-without-leader", grow_without_leader),
    )

    def __init__(self, bed):
        super().__init__(bed.cluster.servers, create(bed.cluster, "keys"), burst=25, pause=0.4)

    def grow(self, random):
        count = len(self.partitions)
        total = min(random.choice([count + 1, count + 1, 2 * count]), _MOST_PARTITIONS)
        with mq.Admin(self.servers, timeout=PATIENCE_SECONDS) as admin:
            admin.add_partitions(self.topic, total)
        self.partitions = range(total)

    def flows(self):
        """Wait until a record sent from now on has been read, of every key."""
        first, seen = len(self.sends.outcomes), len(self._reads.sends)

        def all_read():
            self._check_running()
            fresh = (send for send in self._reads.sends[seen:] if send >= first)
            return len(set(map(self._key_of, fresh))) == _KEYS

        eventually(all_read, PATIENCE_SECONDS)

    def anomalies(self):
        found = super().anomalies()
        for reader, reads in ("the live consumer", self._reads), ("the last", self.history.final):
            found += check_key_order(self.history, reader, reads.sends)
        return found

    def summary(self):
        return f"{len(self.history.final.offsets):,} records in {len(self.partitions)} partitions"

    def _key_of(self, send):
        return send % _KEYS + 1

    def _record(self, send):
        return None, b"%d" % self._key_of(send), tag(send)
