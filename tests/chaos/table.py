"""The compaction workload: keys that are rewritten, deleted, and then left alone for good."""

import time
from contextlib import suppress
from itertools import chain
from random import Random

import mq
from tests.chaos.bed import NODES
from tests.chaos.faults import Fault
from tests.chaos.replicas import folders, records
from tests.faults.load import Writes
from tests.faults.observing import create
from tests.history.history import tag
from tests.history.tables import Update, check_table
from tests.waiting import eventually

_PARTITIONS = 3
_CONFIG = {
    "cleanup.policy": "compact",
    "segment.ms": "1s",
    "delete.retention.ms": "1s",
    "min.cleanable.dirty.ratio": 0.01,
}
_ABSENCE_SECONDS = 8  # time to roll, compact, wait out a tombstone, and compact again

# Sends draw from a window of keys that moves on, so a wrong value is not soon overwritten.
_LIVE_KEYS = 200
_SENDS_PER_KEY = 5
_DELETING_SHARE = 0.4


def stay_away(scene):
    """The node misses tombstones for keys that it holds, for longer than they are retained."""
    with scene.down(scene.leader, cleanly=True):
        time.sleep(_ABSENCE_SECONDS)


class Table(Writes):
    faults = (Fault("outlast-tombstones", stay_away),)

    def __init__(self, bed):
        self._cluster = bed.cluster
        topic = create(bed.cluster, "table", partitions=_PARTITIONS, config=_CONFIG)
        super().__init__(bed.cluster.servers, topic, burst=6, pause=0.2, compression="lz4")
        self._updates = []
        self._random = Random(0)

    def anomalies(self):
        with mq.Consumer(self.servers, self.topic, until="end") as consumer:
            self._final = list(consumer)
        with suppress(AssertionError):  # The last batches reach their segments a moment later.
            eventually(lambda: not self._check_copies(), 10, interval=1)
        return self._check_copies()

    def _check_copies(self):
        copies = {"the final read": self._final}
        for node_id in NODES:
            copies[f"node {node_id}"] = eventually(
                lambda node_id=node_id: self._read_disk(node_id),
                ignoring=(FileNotFoundError, mq.CorruptRecord),
            )
        return [
            f"{anomaly}, in {name}"
            for name, rows in copies.items()
            for anomaly in check_table(self.sends, self._updates, rows)
        ]

    def summary(self):
        gone = {update.key for update in self._updates} - {row.key for row in self._final}
        return (
            f"{len(self._updates):,} records compacted to {len(self._final):,}, "
            f"{len(gone):,} keys gone with their tombstones"
        )

    def _record(self, send):
        number = send // _SENDS_PER_KEY + self._random.randrange(_LIVE_KEYS)
        update = Update(b"%d" % number, self._random.random() < _DELETING_SHARE)
        self._updates.append(update)
        return number % _PARTITIONS, update.key, None if update.deletes else tag(send) * 20

    def _read_disk(self, node_id):
        on_disk = folders(self._cluster, node_id)
        return list(chain.from_iterable(records(on_disk[self.topic, p]) for p in self.partitions))
