"""What a partition's leader allows a transaction to do (KIP-98, KIP-890).

A producer's transactions are ordered by epoch, and then by round. A native producer has one for
each epoch. A Kafka producer keeps its epoch, and its batches do not show the round: only the
coordinator's requests to add a partition, and its markers, do.
"""

from collections import OrderedDict
from typing import NamedTuple

from mq.log import ProducerState
from mq.log.producer_state import next_round
from mq.protocol.errors import Busy, CorruptRecord, InvalidRequest, NotEnrolled, Unconfirmed
from mq.protocol.metadata import PartitionId
from mq.records import BatchHeader, build_marker, read_header, set_producer

_MAX_ADDED = 1 << 16


class Rank(NamedTuple):
    """The place of a transaction among those of its producer."""

    epoch: int
    round: int


_FIRST = Rank(0, 0)


class ProducerKey(NamedTuple):
    """A producer on a partition under one leader, so that an election voids what was added."""

    partition: PartitionId
    leader_epoch: int
    producer_id: int


class AddedPartitions:
    """The partitions that transactions have added but not yet written. The oldest are forgotten."""

    def __init__(self) -> None:
        self._ranks: OrderedDict[ProducerKey, Rank] = OrderedDict()
        self.rank_of = self._ranks.get
        self._unconfirmed: dict[ProducerKey, tuple[Rank, bytes, int]] = {}
        """The round, connection and sequence of the last batch that was told to come again."""

    def add(self, key: ProducerKey, rank: Rank) -> None:
        self._ranks[key] = max(self._ranks.pop(key, _FIRST), rank)
        if len(self._ranks) > _MAX_ADDED:
            self._forget(next(iter(self._ranks)))

    def require_repeat(self, key: ProducerKey, header: BatchHeader, client: bytes) -> None:
        """For the first batch after an abort, which may be a delayed one that the abort was to end.

        Nothing in it tells. But such a batch is on a connection that its client has given up, so
        only a batch of the new transaction comes again over the same connection.
        """
        attempt = self._ranks[key], client, header.base_sequence
        if self._unconfirmed.get(key) != attempt:
            self._unconfirmed[key] = attempt
            raise Unconfirmed(
                f"Producer {header.producer_id} has aborted a transaction. Send this batch again, "
                "to show that it belongs to the next one."
            )

    def settle(self, key: ProducerKey, header: BatchHeader) -> None:
        """Forget an entry once a stored batch makes it needless, or a marker ends it."""
        rank = self._ranks.get(key)
        if rank and (
            rank < _after(header) if header.control else rank.epoch <= header.producer_epoch
        ):
            self._forget(key)

    def _forget(self, key: ProducerKey) -> None:
        del self._ranks[key]
        self._unconfirmed.pop(key, None)


def has_ended(rank: Rank, state: ProducerState | None) -> bool:
    """Whether the partition has seen the end of this transaction, or anything later."""
    return state is not None and rank < (state.epoch, state.round)


def require_added(header: BatchHeader, state: ProducerState | None, rank: Rank | None) -> None:
    """A transaction that the coordinator does not know here would never get its marker."""
    is_open = state is not None and state.transaction_start is not None
    if not is_open and (rank is None or rank.epoch != header.producer_epoch):
        raise NotEnrolled(
            f"The partition is not enrolled in the transaction of producer {header.producer_id}, "
            f"epoch {header.producer_epoch}. Enrol it through the coordinator, and send again."
        )


def refuse_overlap(header: BatchHeader, state: ProducerState | None) -> None:
    """Until its marker, whatever a producer writes would count as part of its open transaction."""
    if state is None or state.transaction_start is None:
        return
    if header.producer_epoch > state.epoch:
        raise Busy(f"The last transaction of producer {header.producer_id} awaits its marker.")
    if not header.transactional:
        raise InvalidRequest(
            f"Producer {header.producer_id} has an open transaction, and sent a batch outside it. "
            "End the transaction first."
        )


def repeated_marker(marker: BatchHeader, state: ProducerState | None) -> int | None:
    """If the marker's work is done, the offset whose commit makes that final.

    Written again, a late marker would end the producer's next transaction.
    """
    if state is None or (state.epoch, state.round) < _after(marker):
        return None
    return max(state.marker_offset or 0, state.batches[0].offset if state.batches else 0)


def check_marker(batch: memoryview, coordinator_epoch: int) -> BatchHeader:
    """The header of a control batch, if that is exactly a marker of this coordinator's."""
    header = read_header(batch)
    expected = build_marker(
        header.producer_id,
        header.producer_epoch,
        commit=not header.aborts,
        coordinator_epoch=coordinator_epoch,
        timestamp=header.max_timestamp,
    )
    set_producer(expected, header.producer_id, header.producer_epoch, header.base_sequence, True)
    ends_nothing = header.producer_id < 0 or header.base_sequence < -1 or _after(header) <= _FIRST
    if ends_nothing or batch != expected:
        raise CorruptRecord(f"A control batch is no marker of coordinator {coordinator_epoch}.")
    return header


def _after(marker: BatchHeader) -> Rank:
    """The first transaction that a marker leaves alone."""
    return Rank(marker.producer_epoch, next_round(marker))
