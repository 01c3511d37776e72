"""Finds the transactions whose markers were in damaged bytes, and how each had ended.

Without its marker a transaction would run on into its producer's next one and share that one's
fate. The segment's list of aborted transactions tells the outcome: one that it lacks committed.
"""

from dataclasses import dataclass

from msgspec import Struct

from mq.log.aborted import Aborted
from mq.log.producers import ProducerStates, Transaction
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
class _Open:
    epoch: int
    first_offset: int
    holes_before: int
    """How many holes there were when it was last known to be open."""


@dataclass
class _Hole:
    offsets: range
    aborts: dict[int, Transaction] | None
    """By their marker's offset, if the segment's list survives."""


class Markers:
    """Is shown a log from its start: each segment, and each batch and hole in it."""

    def __init__(self, saved_offset: int) -> None:
        """No list of aborts goes beyond `saved_offset`."""
        self._saved_offset = saved_offset
        self.lost: dict[int, LostMarker] = {}
        """By offset."""

        self.harmed: dict[tuple[int, int], None] = {}
        """The producer and first offset of each transaction that was open across a hole."""

        self._open: dict[int, _Open] = {}
        self._holes: list[_Hole] = []
        self._aborted: Aborted | None = None

    def enter(self, aborted: Aborted | None) -> None:
        self._aborted = aborted

    def compare(self, states: ProducerStates) -> None:
        """Take in the producer state that was saved at this point."""
        starts = {id: at for id, s in states.items() if (at := s.transaction_start) is not None}
        for id, transaction in list(self._open.items()):
            if id not in starts or starts[id] > transaction.first_offset:
                self._ended_unseen(id)
        self._open = {id: _Open(states[id].epoch, starts[id], len(self._holes)) for id in starts}

    def hole(self, offsets: range) -> None:
        self._holes.append(_Hole(offsets, self._aborts_in(offsets)))
        self.harmed.update({(id, each.first_offset): None for id, each in self._open.items()})

    def batch(self, header: BatchHeader) -> None:
        if not (header.transactional or header.control):
            return
        id = header.producer_id
        if id in self._open and not self._belongs_to(self._open[id], header):
            self._ended_unseen(id)
        if header.control:
            self._open.pop(id, None)
        else:
            begun = _Open(header.producer_epoch, header.base_offset, 0)
            self._open.setdefault(id, begun).holes_before = len(self._holes)

    def _belongs_to(self, transaction: _Open, header: BatchHeader) -> bool:
        """Each transaction has an epoch of its own, and its marker carries a later one."""
        if header.producer_epoch <= transaction.epoch + header.control:
            return True
        if not header.aborts:
            return False
        aborts = self._aborts_in(range(header.base_offset, header.next_offset))
        return aborts is None or any(
            each.first_offset <= transaction.first_offset for each in aborts.values()
        )

    def _aborts_in(self, offsets: range) -> dict[int, Transaction] | None:
        if self._aborted is None or offsets.stop > self._saved_offset:
            return None
        found = self._aborted.overlapping(offsets.start, offsets.stop)
        return {each.marker_offset: each for each in found if each.marker_offset in offsets}

    def _ended_unseen(self, id: int) -> None:
        transaction = self._open.pop(id)
        holes = self._holes[transaction.holes_before :]
        aborts = {at: each for hole in holes for at, each in (hole.aborts or {}).items()}
        own = [
            at
            for at, each in aborts.items()
            if each.producer_id == id and each.first_offset <= transaction.first_offset
        ]
        # The latest offset, so that a follower that stopped short of the true one gets it too.
        free = (
            at
            for hole in reversed(holes)
            for at in reversed(hole.offsets)
            if at not in aborts and at not in self.lost
        )
        if (offset := own[0] if own else next(free, None)) is not None:
            is_certain = bool(own) or all(hole.aborts is not None for hole in holes)
            commit = is_certain and not own
            self.lost[offset] = LostMarker(
                offset, id, transaction.epoch, transaction.first_offset, commit, is_certain
            )
