"""Which transaction a request may touch, and how one gives way to the next (KIP-890)."""

from random import Random

from msgspec.structs import replace

from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.transactions.records import Decision, TransactionMetadata
from mq.protocol.classic_transactions import ProducerIdAndEpoch
from mq.protocol.errors import Fenced
from mq.protocol.limits import MAX_TRANSACTION_EPOCH, MAX_TRANSACTION_ROUND
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import draw_producer_id, id_space_of
from mq.protocol.transactions import (
    InitProducer,
    TransactionRef,
    TransactionResult,
    TransactionTicket,
)

_MAX_RESERVED = 1000
"""With the most partitions and offsets of a decision, so many still fit one record."""


def is_current(entry: TransactionMetadata, number: int) -> bool:
    """A request for any other ticket is late, and must leave the present transaction alone."""
    return number == entry.ticket.number


def may_take_over(entry: TransactionMetadata, request: InitProducer) -> bool:
    """Only from the owner that the producer has seen, so not by a request that was long delayed."""
    return request.replaces == entry.owner


def is_stored(entry: TransactionMetadata, partitions: tuple[PartitionId, ...]) -> bool:
    """Whether any coordinator would give these partitions a marker. Only then may they enrol."""
    return {*entry.partitions, *entry.reserved}.issuperset(partitions)


def with_reservation(entry: TransactionMetadata) -> TransactionMetadata:
    """As a successor must see it, which cannot know what the transaction has taken on."""
    partitions = tuple(dict.fromkeys((*entry.partitions, *entry.reserved)))
    return replace(entry, partitions=partitions, reserved=())


def next_ticket(
    last: TransactionTicket | None, number: int, random: Random, id_space: int | None = None
) -> TransactionTicket:
    """In the id space of the last, unless a new owner brings its own."""
    if last is None or id_space not in (None, id_space_of(last.producer_id)):
        return TransactionTicket(number, draw_producer_id(id_space, random), 0)
    if last.epoch >= MAX_TRANSACTION_EPOCH:
        return TransactionTicket(number, draw_producer_id(id_space_of(last.producer_id), random), 0)
    return TransactionTicket(number, last.producer_id, last.epoch + 1)


def next_round(last: TransactionTicket, number: int) -> TransactionTicket | None:
    """Under the same epoch, unless that has run out of rounds."""
    if last.round >= MAX_TRANSACTION_ROUND:
        return None
    return replace(last, number=number, round=last.round + 1)


def identity_of(ticket: TransactionTicket) -> ProducerIdAndEpoch:
    return ProducerIdAndEpoch(ticket.producer_id, ticket.epoch)


def count(offsets: tuple[PendingOffsets, ...]) -> int:
    """Against the limit on enrolments. A group takes room even before it has offsets."""
    return sum(len(each.commits) or 1 for each in offsets)


def ended(
    entry: TransactionMetadata, ticket: TransactionTicket, now_ms: int, cause: str | None
) -> TransactionMetadata:
    """The entry once its transaction is aborted for a `cause`, or else committed."""
    decision = entry.decision
    reserves = entry.is_hot and cause is None and len(entry.partitions) <= _MAX_RESERVED
    offsets = tuple(each for each in entry.offsets if each.commits and cause is None)
    if entry.partitions or offsets:
        opened_ms = entry.since_ms if entry.partitions else now_ms
        commit, keeps_epoch = cause is None, ticket.round > 0
        decision = Decision(entry.ticket, commit, opened_ms, entry.partitions, offsets, keeps_epoch)
    return replace(
        entry,
        ticket=ticket,
        since_ms=now_ms,
        last_commit=entry.ticket.number if cause is None else entry.last_commit,
        partitions=(),
        offsets=(),
        reserved=entry.partitions if reserves else (),
        is_hot=False,
        decision=decision,
        cause=cause or "",
        former=None,
    )


def outcome(number: int, last_commit: int) -> TransactionResult:
    """Of a transaction that has ended."""
    if number == last_commit:
        return "committed"
    return "aborted" if number > last_commit else "unknown"


def fenced(entry: TransactionMetadata, claim: TransactionRef) -> Fenced:
    return Fenced(
        f"Another producer has taken over the transactional_id {claim.transactional_id!r}. Close "
        "this one, and give each running producer an id of its own.",
        maybe_written=outcome(claim.number, entry.former_commit) != "aborted",
    )
