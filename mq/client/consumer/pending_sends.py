"""The sends that a process makes while a consumer has unfinished records. Commits wait for them.

Each batch that takes such a send holds the commits at the first records that were then unfinished.
An acknowledgement ends the hold. A failure ends it only if the program has dealt with it. The
*reader* is the thread or task that polls the consumer.

    Who got the error                           The hold ends
    The reader, still on the same records       yes: it goes on knowingly, or does not finish them
    The reader, later                           no: it has finished those records already
    Another thread or task, from a delivery     yes, unless the reader has a send in the batch
    Another's `flush`, a callback, or nobody    no
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from mq.client.consumer.partition import PartitionState
from mq.protocol.errors import Error

active_trackers: dict["PendingSends", None] = {}
"""Those of the consumers that have unfinished records now. `send` tells each of them."""

_reader: ContextVar[object] = ContextVar("reader", default=None)


class PendingSend(Protocol):
    """A batch's result, or a send that waits in line for a batch."""

    done: bool
    error: Error | None
    read_by: object
    """The `reader()` that has read all its errors from deliveries. False until then."""

    def successors(self) -> Collection["PendingSend"]:
        """The batches that its records have moved to, if they have."""


class _Hold(NamedTuple):
    since: object
    """`UnfinishedRecords.progress` at the first send."""

    floors: Mapping[PartitionState, int]
    is_own: bool
    """The reader has made one of the sends."""


def reader() -> object:
    """Stands for this thread, or for a task and those it starts, once it has read a consumer."""
    return _reader.get()


def note_error_seen(sent: PendingSend, for_anybody: bool = False) -> None:
    """The calling thread or task has been given the batch's error."""
    for sends in list(active_trackers):
        if for_anybody or sends.reader is reader():
            sends.release_current(sent)


class PendingSends:
    """Senders on any thread add holds, and the consumer's session takes them away.

    There is no lock. A send is noted before its record can be done, so whoever reads what is done
    first and the holds second misses none.
    """

    def __init__(
        self,
        progress: Callable[[], object],
        current_floors: Callable[[], Mapping[PartitionState, int]],
    ) -> None:
        self.is_on = False
        self.reader: object = None
        self.noted: set[PendingSend] = set()
        """Those that hold the current poll's records already, for a send of the reader's."""

        self._noted_for_others: set[PendingSend] = set()
        self._progress = progress
        self._current_floors = current_floors
        self.holds: dict[PendingSend, _Hold] = {}

    def register_reader(self) -> None:
        """Call it on the thread, or in the task, that reads."""
        if _reader.get() is None:
            _reader.set(object())
        self.reader = _reader.get()

    def begin(self) -> None:
        """Other records are the unfinished ones from now on."""
        if self.is_on:
            self.noted, self._noted_for_others = set(), set()
            active_trackers[self] = None

    def end(self) -> None:
        active_trackers.pop(self, None)

    def note(self, sent: PendingSend) -> None:
        is_own = _reader.get() is self.reader
        noted = self.noted if is_own else self._noted_for_others
        if sent not in noted:
            self._add(sent, _Hold(self._progress(), self._current_floors(), is_own))
            noted.add(sent)

    def floors(self) -> Mapping[PartitionState, int]:
        """The offsets that commits must not pass."""
        self.failures()
        return _lowest(list(self.holds.values()))

    def is_pending(self) -> bool:
        """Whether a send is neither acknowledged nor has failed."""
        self._follow_moves()
        return not all(sent.done for sent in list(self.holds))

    def failures(self) -> dict[PendingSend, Error]:
        """End the holds that are over, and give those that have failed."""
        failed = {}
        self._follow_moves()
        for sent, hold in self.holds.copy().items():
            if sent.done:
                is_foreign = sent.read_by is not False and sent.read_by is not self.reader
                if sent.error is None or (is_foreign and not hold.is_own):
                    self._end_hold(sent)
                else:
                    failed[sent] = sent.error
        return failed

    def take_back(self, failed: Iterable[PendingSend]) -> Mapping[PartitionState, int]:
        """End these holds, and say from where their records must be returned again."""
        floors = _lowest([hold for sent in failed if (hold := self._end_hold(sent))])
        self._forget(floors)
        return floors

    def release_current(self, only: PendingSend | None = None) -> None:
        """End the holds, or one batch's, that concern only the records that are unfinished now."""
        progress = self._progress()
        if only not in self.holds:
            self._follow_moves()
        for sent in list(self.holds) if only is None else [only]:
            if (hold := self.holds.get(sent)) and hold.since == progress:
                self._end_hold(sent)

    def _forget(self, starts: Mapping[PartitionState, int]) -> None:
        """The records from these offsets on will be returned again."""
        for sent, (since, floors, is_own) in self.holds.copy().items():
            if gone := {p for p in starts.keys() & floors.keys() if floors[p] >= starts[p]}:
                if others := {p: offset for p, offset in floors.items() if p not in gone}:
                    self.holds[sent] = _Hold(since, others, is_own)
                else:
                    self._end_hold(sent)

    def _end_hold(self, sent: PendingSend) -> _Hold | None:
        hold = self.holds.pop(sent, None)
        self.noted.discard(sent)
        self._noted_for_others.discard(sent)
        return hold

    def _add(self, sent: PendingSend, hold: _Hold) -> None:
        if earlier := self.holds.get(sent):
            since = hold.since if hold.since == earlier.since else None
            hold = _Hold(since, _lowest([earlier, hold]), hold.is_own or earlier.is_own)
        self.holds[sent] = hold

    def _follow_moves(self) -> None:
        moved = list(self.holds)
        for sent in moved:
            if (successors := sent.successors()) and (hold := self.holds.get(sent)):
                for successor in successors:
                    self._add(successor, hold)
                moved += successors
                self._end_hold(sent)


def _lowest(holds: list[_Hold]) -> dict[PartitionState, int]:
    lowest: dict[PartitionState, int] = {}
    for floors in {id(hold.floors): hold.floors for hold in holds}.values():
        for partition, offset in floors.items():
            lowest[partition] = min(offset, lowest.get(partition, offset))
    return lowest
