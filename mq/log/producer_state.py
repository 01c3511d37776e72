"""What a log remembers of each producer: enough to store every batch once and in order, and
where its open transaction begins (KIP-98)."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from mq.protocol.errors import Fenced
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import BatchHeader

IDLE_LIMIT_MS = 3_600_000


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
