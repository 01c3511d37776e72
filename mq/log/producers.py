"""What a log remembers of each producer, to store every batch once and in order (KIP-98)."""

from msgspec import Struct, structs

from mq.protocol.errors import Fenced, OutOfSequence
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import BatchHeader

IDLE_LIMIT_MS = 3_600_000
_SWEEP_INTERVAL_MS = 60_000
_SEQUENCES = 1 << 31

_REMEMBERED = 2 * MAX_BATCHES_IN_FLIGHT
"""The second half lets most truncations forget batches, and so read nothing."""


class StoredBatch(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    next_sequence: int
    offset: int


class ProducerState(Struct, frozen=True, array_like=True, gc=False):
    epoch: int
    batches: tuple[StoredBatch, ...]
    """The newest first."""

    seen_ms: int | None
    """`None` after recovery, which has no clock, until the next sweep."""


ProducerStates = dict[int, ProducerState]


class Producers:
    def __init__(self, states: ProducerStates) -> None:
        self._states = dict(states)
        self._sweep_ms = 0

    def check(self, header: BatchHeader) -> int | None:
        """The offset that the batch already has if it is a retry, or `None` to append it."""
        if header.producer_id < 0:
            return None
        state = self._states.get(header.producer_id)
        sequence = header.base_sequence
        if state is None or header.producer_epoch > state.epoch:
            expected = 0
        elif header.producer_epoch < state.epoch:
            raise Fenced(
                f"Producer {header.producer_id} is at epoch {state.epoch}, so its batch from "
                f"epoch {header.producer_epoch} is refused."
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

    def record(self, header: BatchHeader, offset: int, now_ms: int | None) -> None:
        if header.producer_id < 0:
            return
        batches: tuple[StoredBatch, ...] = (
            StoredBatch(header.base_sequence, _next_sequence(header), offset),
        )
        state = self._states.get(header.producer_id)
        if state is not None and state.epoch == header.producer_epoch:
            batches += state.batches[: _REMEMBERED - 1]
        self._states[header.producer_id] = ProducerState(header.producer_epoch, batches, now_ms)

    def snapshot(self) -> ProducerStates:
        return self._states.copy()

    def expire(self, now_ms: int) -> int | None:
        """Forget idle producers. Return when to call again, if any are left."""
        if now_ms >= self._sweep_ms:
            self._states = {
                id: structs.replace(state, seen_ms=now_ms) if state.seen_ms is None else state
                for id, state in self._states.items()
                if state.seen_ms is None or now_ms - state.seen_ms < IDLE_LIMIT_MS
            }
            oldest_ms = min((s.seen_ms or now_ms for s in self._states.values()), default=now_ms)
            self._sweep_ms = max(oldest_ms + IDLE_LIMIT_MS, now_ms + _SWEEP_INTERVAL_MS)
        return self._sweep_ms if self._states else None


def forget_from(states: ProducerStates, offset: int) -> ProducerStates:
    """The states without the batches from `offset` on."""
    return {
        id: structs.replace(state, batches=kept)
        for id, state in states.items()
        if (kept := tuple(batch for batch in state.batches if batch.offset < offset))
    }


def can_forget_from(states: ProducerStates, offset: int) -> bool:
    """Whether `forget_from` leaves all that a replay of the log up to `offset` would find."""
    for state in states.values():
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
