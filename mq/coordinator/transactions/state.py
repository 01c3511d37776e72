"""The state of every transactional id. A replay finds it, or more partitions enrolled."""

from collections import deque
from collections.abc import Callable
from random import Random

from mq.coordinator.effects import Turn
from mq.coordinator.internal_topics import LeaderRequests, StateLog
from mq.coordinator.internal_topics.creation import TRANSACTIONS
from mq.coordinator.transactions import records, rules
from mq.coordinator.transactions.records import TransactionMetadata
from mq.protocol.view import View

_NUMBER_BITS = 36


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
        """Their partitions and offsets."""

        self.log = StateLog(TRANSACTIONS, turn, view, leaders, random, wall_clock_ms, self._replay)
        self._last_number = view.coordinator_epoch << _NUMBER_BITS
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()

    def draw_number(self) -> int:
        """One above all that this or an earlier coordinator has drawn."""
        self._last_number += 1
        return self._last_number

    def has_drawn(self, number: int) -> bool:
        """If not, the number is a later coordinator's."""
        return number <= self._last_number

    def write(self, name: str, entry: TransactionMetadata | None) -> None:
        self._apply(name, entry)
        self.log.append(*records.encode(name, entry))

    def assume(self, name: str, entry: TransactionMetadata) -> None:
        """Change an entry in a way that its last record allows for."""
        self._apply(name, entry)

    def when_durable(self, action: Callable[[], None]) -> None:
        """Act once all that has been written so far is sure to outlive this coordinator."""
        self._waiting.append((self.log.appended, action))

    def release(self) -> None:
        while self._waiting and self._waiting[0][0] <= self.log.durable:
            self._waiting.popleft()[1]()

    def _replay(self, key: bytes, value: bytes | None) -> None:
        name, entry = records.decode(key, value)
        self._apply(name, entry and rules.with_reservation(entry))

    def _apply(self, name: str, entry: TransactionMetadata | None) -> None:
        if old := self.unfinished.pop(name, None):
            self.size -= _size(old)
        if entry is None:
            self.entries.pop(name, None)
            return
        self.entries[name] = entry
        if entry.is_open or entry.decision:
            self.unfinished[name] = entry
            self.size += _size(entry)


def _size(entry: TransactionMetadata) -> int:
    size = len(entry.partitions) + rules.count(entry.offsets)
    if decision := entry.decision:
        size += len(decision.partitions) + rules.count(decision.offsets)
    return size
