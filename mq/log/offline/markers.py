"""Finds the transactions whose markers were in damaged bytes, and how each had ended.

Without its marker a transaction would run on into its producer's next one and share that one's
fate. The segment's list of aborted transactions tells the outcome: one that it lacks committed.

Where a Kafka producer's transactions share an epoch, only that list shows that one has ended. Two
in a row that it lacks stay one, which commits.
"""

from dataclasses import dataclass

from msgspec import Struct

from mq.log.producer_state import CompletedTransaction, ProducerStates
from mq.log.transaction_index import TransactionIndex
from mq.records import BatchHeader


class LostMarker(Struct, frozen=True):
    offset: int
    """Where a repair writes it again."""

    producer_id: int
    producer_epoch: int
    """That of the transaction."""

    first_offset: int
    commit: bool
    is_certain: bool
    """If not, the outcome is lost too, and an abort is the one that shows nothing wrongly."""


@dataclass
class _OpenTransaction:
    epoch: int
    first_offset: int
    last_offset: int
    """Of its latest batch that is known."""

    skips_before: int
    """How many corrupt ranges had been skipped when it was last known to be open."""


@dataclass
class _LostOffsets:
    offsets: range
    aborts: dict[int, CompletedTransaction] | None
    """By their marker's offset, if the segment's list survives."""


class LostMarkerFinder:
    """For each segment from the log's start, call `compare` with its producer snapshot, `enter`
    with its transaction index, and then `batch` or `skip` for each piece of it."""

    def __init__(self, saved_offset: int) -> None:
        """No list of aborts goes beyond `saved_offset`."""
        self._saved_offset = saved_offset
        self.lost: dict[int, LostMarker] = {}
        """By offset."""

        self.harmed: dict[tuple[int, int], None] = {}
        """The producer and first offset of each transaction that was open across damage."""

        self._open: dict[int, _OpenTransaction] = {}
        self._skipped: list[_LostOffsets] = []
        self._aborted: TransactionIndex | None = None

    def enter(self, aborted: TransactionIndex | None) -> None:
        self._aborted = aborted

    def compare(self, states: ProducerStates) -> None:
        """Take in the producer state that was saved at this point."""
        starts = {id: at for id, s in states.items() if (at := s.transaction_start) is not None}
        for id, transaction in list(self._open.items()):
            if id in starts:
                self._split(id, starts[id])
            if id not in starts or starts[id] > transaction.first_offset:
                self._ended_unseen(id)
        skipped = len(self._skipped)
        self._open = {
            id: _OpenTransaction(states[id].epoch, at, at, skipped) for id, at in starts.items()
        }

    def skip(self, offsets: range) -> None:
        self._skipped.append(_LostOffsets(offsets, self._aborts_in(offsets)))
        for each in (self._skipped[-1].aborts or {}).values():
            self._split(each.producer_id, each.first_offset)
        self.harmed.update({(id, each.first_offset): None for id, each in self._open.items()})

    def batch(self, header: BatchHeader) -> None:
        if not (header.transactional or header.control):
            return
        id = header.producer_id
        offsets = range(header.base_offset, header.next_offset)
        aborts = self._aborts_in(offsets) if header.aborts and self._skipped else None
        for each in (aborts or {}).values():
            self._split(id, each.first_offset)
        if id in self._open and not self._belongs_to(id, header, aborts):
            self._ended_unseen(id)
        if header.control:
            self._open.pop(id, None)
        else:
            begun = _OpenTransaction(header.producer_epoch, header.base_offset, 0, 0)
            transaction = self._open.setdefault(id, begun)
            transaction.last_offset = header.base_offset
            transaction.skips_before = len(self._skipped)

    def _belongs_to(
        self, id: int, header: BatchHeader, aborts: dict[int, CompletedTransaction] | None
    ) -> bool:
        """`aborts` are those of an abort marker. A marker may carry a later epoch."""
        transaction = self._open[id]
        if _own_aborts(id, transaction, self._skipped[transaction.skips_before :]):
            return False
        if aborts is not None:
            return any(each.first_offset <= transaction.first_offset for each in aborts.values())
        return header.aborts or header.producer_epoch <= transaction.epoch + header.control

    def _split(self, id: int, first_offset: int) -> None:
        """A transaction is known to begin here. If one seems to run across that, it was two."""
        seeming = self._open.get(id)
        if seeming and seeming.first_offset < first_offset <= seeming.last_offset:
            between = range(seeming.first_offset, first_offset)
            skipped = [
                _LostOffsets(
                    range(lost.offsets.start, min(lost.offsets.stop, first_offset)), lost.aborts
                )
                for lost in self._skipped
                if lost.offsets.start in between
            ]
            self._note_lost(id, seeming, skipped)
            seeming.first_offset = first_offset

    def _aborts_in(self, offsets: range) -> dict[int, CompletedTransaction] | None:
        if self._aborted is None or offsets.stop > self._saved_offset:
            return None
        found = self._aborted.overlapping(offsets.start, offsets.stop)
        return {each.marker_offset: each for each in found if each.marker_offset in offsets}

    def _ended_unseen(self, id: int) -> None:
        transaction = self._open.pop(id)
        self._note_lost(id, transaction, self._skipped[transaction.skips_before :])

    def _note_lost(
        self, id: int, transaction: _OpenTransaction, skipped: list[_LostOffsets]
    ) -> None:
        aborts = {at for lost in skipped for at in lost.aborts or ()}
        own = _own_aborts(id, transaction, skipped)
        # The latest offset, so that a follower that stopped short of the true one gets it too.
        free = (
            at
            for lost in reversed(skipped)
            for at in reversed(lost.offsets)
            if at not in aborts and at not in self.lost
        )
        if (offset := own[0] if own else next(free, None)) is not None:
            is_certain = bool(own) or all(lost.aborts is not None for lost in skipped)
            commit = is_certain and not own
            self.lost[offset] = LostMarker(
                offset, id, transaction.epoch, transaction.first_offset, commit, is_certain
            )


def _own_aborts(id: int, transaction: _OpenTransaction, skipped: list[_LostOffsets]) -> list[int]:
    """The offset of its marker, if that was in one of these ranges and aborted it."""
    return [
        at
        for lost in skipped
        for at, each in (lost.aborts or {}).items()
        if each.producer_id == id and each.first_offset <= transaction.first_offset
    ]
