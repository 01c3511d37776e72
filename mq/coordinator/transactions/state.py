"""The state of every transactional id, as `__transactions` stores it."""

from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from mq.coordinator.effects import Turn
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.internal_topics.creation import TRANSACTIONS
from mq.coordinator.internal_topics.state_log import StateLog
from mq.coordinator.leader_requests import LeaderRequests
from mq.coordinator.transactions import records
from mq.coordinator.transactions.records import TransactionMetadata
from mq.protocol.view import View


class TransactionTable:
    def __init__(
        self,
        turn: Turn,
        view: View,
        leaders: LeaderRequests,
        random: Random,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        self.entries: dict[str, TransactionMetadata] = {}
        self.unfinished: dict[str, TransactionMetadata] = {}
        """Those with a transaction that is open, or has work left."""

        self.size = 0
        """How many partitions and offsets those have together."""

        self.log = StateLog(TRANSACTIONS, turn, view, leaders, random, wall_clock_ms, self._replay)

    def write(self, name: str, entry: TransactionMetadata | None) -> None:
        self.apply(name, entry)
        self.log.append(*records.encode(name, entry))

    def apply(self, name: str, entry: TransactionMetadata | None) -> None:
        """Change an entry without a record. Only for a change that its last record allows for."""
        if old := self.unfinished.pop(name, None):
            self.size -= _size(old)
        if entry is None:
            self.entries.pop(name, None)
            return
        self.entries[name] = entry
        if entry.is_open or entry.decision:
            self.unfinished[name] = entry
            self.size += _size(entry)

    def _replay(self, key: bytes, value: bytes | None) -> None:
        name, entry = records.decode(key, value)
        self.apply(name, entry and _with_reservation(entry))


def _size(entry: TransactionMetadata) -> int:
    size = len(entry.partitions) + count_offsets(entry.offsets)
    if decision := entry.decision:
        size += len(decision.partitions) + count_offsets(decision.offsets)
    return size


def _with_reservation(entry: TransactionMetadata) -> TransactionMetadata:
    """A successor cannot know which reserved partitions were added, so it assumes all."""
    partitions = tuple(dict.fromkeys((*entry.partitions, *entry.reserved)))
    return replace(entry, partitions=partitions, reserved=())


def count_offsets(offsets: tuple[PendingOffsets, ...]) -> int:
    """For the limit on added partitions. A group counts as one even before it has offsets."""
    return sum(len(each.commits) or 1 for each in offsets)
