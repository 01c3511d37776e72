"""What a log remembers of each producer: enough to store every batch once and in order, and
where its open transaction begins (KIP-98)."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from mq.protocol.errors import Fenced, OutOfSequence, UnknownProducer
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import BatchHeader

IDLE_LIMIT_MS = 3_600_000
_EXPIRY_INTERVAL_MS = 60_000
_SEQUENCES = 1 << 31

_REMEMBERED = 2 * MAX_BATCHES_IN_FLIGHT
"""The second half lets most truncations forget batches, and so read nothing."""


class BatchMetadata(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    next_sequence: int
    offset: int


class ProducerState(Struct, frozen=True, array_like=True, gc=False):
    epoch: int
    batches: tuple[BatchMetadata, ...]
    """Those of this epoch, the newest first. After a marker there may be none."""

    seen_ms: int | None
    """`None` after recovery, which has no clock, until `expire` next runs."""

    transaction_start: int | None = None
    """The first offset of its open transaction."""

    marker_offset: int | None = None
    """Where its last transaction ended."""

    round: int = 0
    """The transactions of this epoch with a lower round have ended."""

    follows_abort: bool = False
    """Its last batch is an abort marker that kept the epoch, and so fenced no write."""


class CompletedTransaction(NamedTuple):
    """One that has ended."""

    producer_id: int
    first_offset: int
    marker_offset: int


ProducerStates = dict[int, ProducerState]


class ProducerTable:
    """The producer state of one log, by producer id. That of an open log belongs to the loop."""

    def __init__(self, states: ProducerStates) -> None:
        self._states = dict(states)
        self._expiry_ms = 0
        self.get = self._states.get
        starts = [(at, id) for id, s in states.items() if (at := s.transaction_start) is not None]
        self.transactions = {id: start for start, id in sorted(starts)}
        """The first offset of each open transaction by producer, the oldest first."""

    def check(self, header: BatchHeader, resumes: bool = False) -> int | None:
        """The offset that the batch already has if it is a retry, or `None` to append it.

        With `resumes` its sender promises that no earlier batch is still to come, so a producer
        that is not remembered may go on from any sequence.
        """
        if header.producer_id < 0:
            return None
        state = self._states.get(header.producer_id)
        sequence = header.base_sequence
        refuse_old_epoch(header.producer_id, header.producer_epoch, state)
        if state is not None and header.producer_epoch != state.epoch:
            expected = 0
        elif state is None or not state.batches:
            if sequence == 0 or resumes:
                return None
            raise UnknownProducer(
                f"Producer {header.producer_id} sent sequence {sequence} where 0 is next, since "
                "the partition remembers no batch of it. Send any earlier batches first."
            )
        elif sequence == (expected := state.batches[0].next_sequence):
            return None
        else:
            for batch in state.batches[:MAX_BATCHES_IN_FLIGHT]:
                if batch.sequence == sequence and batch.next_sequence == _next_sequence(header):
                    return batch.offset
        if sequence != expected:
            raise OutOfSequence(
                f"Producer {header.producer_id} sent sequence {sequence} where {expected} is "
                "next. Send the earlier batches first."
            )
        return None

    def check_epoch(self, producer_id: int, epoch: int) -> None:
        refuse_old_epoch(producer_id, epoch, self._states.get(producer_id))

    def record(
        self, header: BatchHeader, offset: int, now_ms: int | None
    ) -> CompletedTransaction | None:
        """Take note of a stored batch. If it is a marker, return the transaction that it ends."""
        id, epoch = header.producer_id, header.producer_epoch
        if id < 0:
            return None
        state = self._states.get(id)
        batches, round = (state.batches, state.round) if state and state.epoch == epoch else ((), 0)
        if header.control:
            round = next_round(header)
            self._states[id] = ProducerState(
                epoch, batches, now_ms, None, offset, round, header.aborts and round > 0
            )
            start = self.transactions.pop(id, None)
            return None if start is None else CompletedTransaction(id, start, offset)
        if header.transactional:
            self.transactions.setdefault(id, offset)
        stored = BatchMetadata(header.base_sequence, _next_sequence(header), offset)
        self._states[id] = ProducerState(
            epoch,
            (stored, *batches[: _REMEMBERED - 1]),
            now_ms,
            self.transactions.get(id),
            None if state is None else state.marker_offset,
            round,
        )
        return None

    def snapshot(self) -> ProducerStates:
        return self._states.copy()

    def expire(self, now_ms: int) -> int | None:
        """Forget idle producers. Return when to call again, if any are left."""
        if now_ms >= self._expiry_ms:
            for id, state in list(self._states.items()):
                if state.seen_ms is None or not may_expire(state):
                    self._states[id] = structs.replace(state, seen_ms=now_ms)
                elif now_ms - state.seen_ms >= IDLE_LIMIT_MS:
                    del self._states[id]
            oldest_ms = min((s.seen_ms or now_ms for s in self._states.values()), default=now_ms)
            self._expiry_ms = max(oldest_ms + IDLE_LIMIT_MS, now_ms + _EXPIRY_INTERVAL_MS)
        return self._expiry_ms if self._states else None


def refuse_old_epoch(producer_id: int, epoch: int, state: ProducerState | None) -> None:
    if state is not None and epoch < state.epoch:
        raise Fenced(
            f"Producer {producer_id} is at epoch {state.epoch}, so nothing more is taken from "
            f"epoch {epoch}."
        )


def next_round(marker: BatchHeader) -> int:
    """A marker's sequence is the last round of its epoch that has ended: -1 if it begins one."""
    return marker.base_sequence + 1


def may_expire(state: ProducerState) -> bool:
    """Only a marker ends a transaction, however long its producer is silent."""
    return state.transaction_start is None


def remembered_offsets(states: ProducerStates) -> Iterator[int]:
    """The batches from which a replay learns all that `check` relies on."""
    for state in states.values():
        yield from (batch.offset for batch in state.batches[:MAX_BATCHES_IN_FLIGHT])
        if state.marker_offset is not None:
            yield state.marker_offset


def without_transactions(states: ProducerStates) -> ProducerStates:
    return {id: structs.replace(state, transaction_start=None) for id, state in states.items()}


def forget_from(states: ProducerStates, offset: int) -> ProducerStates:
    """The states without the batches from `offset` on."""

    def if_kept(at: int | None) -> int | None:
        return at if at is not None and at < offset else None

    kept = {
        id: structs.replace(
            state,
            batches=tuple(batch for batch in state.batches if batch.offset < offset),
            transaction_start=if_kept(state.transaction_start),
            marker_offset=if_kept(state.marker_offset),
        )
        for id, state in states.items()
    }
    return {id: s for id, s in kept.items() if s.batches or s.marker_offset is not None}


def can_forget_from(states: ProducerStates, offset: int) -> bool:
    """Whether `forget_from` leaves all that a replay of the log up to `offset` would find."""
    for state in states.values():
        if state.marker_offset is not None and state.marker_offset >= offset:
            return False
        if state.round and (state.transaction_start or 0) >= offset:
            return False  # Only its marker tells whether the round before was aborted.
        kept = sum(batch.offset < offset for batch in state.batches)
        if kept >= min(len(state.batches), MAX_BATCHES_IN_FLIGHT):
            continue
        remembers_first = state.batches[-1].sequence == 0
        may_have_earlier_epoch = state.epoch > 0
        if not remembers_first or (kept == 0 and may_have_earlier_epoch):
            return False
    return True


def _next_sequence(header: BatchHeader) -> int:
    return (header.base_sequence + header.last_offset_delta + 1) % _SEQUENCES
