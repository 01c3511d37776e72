"""What a partition's leader allows a transaction to do (KIP-98, KIP-890)."""

from collections import OrderedDict
from typing import NamedTuple

from mq.log import ProducerState
from mq.protocol.errors import Busy, CorruptRecord, InvalidRequest, NotEnrolled
from mq.protocol.metadata import PartitionId
from mq.records import BatchHeader, build_marker, read_header

_MAX_ENROLMENTS = 1 << 16


class Seat(NamedTuple):
    """A producer on a partition under one leader, so that no enrolment outlives an election."""

    partition: PartitionId
    leader_epoch: int
    producer_id: int


class Enrolments:
    """A shard's transactions that are announced but have no batch yet. The oldest are forgotten."""

    def __init__(self) -> None:
        self._epochs: OrderedDict[Seat, int] = OrderedDict()
        self.epoch_of = self._epochs.get

    def add(self, seat: Seat, producer_epoch: int) -> None:
        self._epochs[seat] = max(self._epochs.pop(seat, 0), producer_epoch)
        if len(self._epochs) > _MAX_ENROLMENTS:
            self._epochs.popitem(last=False)

    def settle(self, seat: Seat, header: BatchHeader) -> None:
        """Forget an enrolment that a stored batch proves, or that a marker ends."""
        enrolled = self._epochs.get(seat)
        if enrolled is not None and enrolled + header.control <= header.producer_epoch:
            del self._epochs[seat]


def require_enrolment(header: BatchHeader, state: ProducerState | None, epoch: int | None) -> None:
    """A transaction that the coordinator does not know here would never get its marker."""
    is_open = state is not None and state.transaction_start is not None
    if not is_open and epoch != header.producer_epoch:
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
    if state is None or state.epoch < marker.producer_epoch:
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
    if header.producer_id < 0 or header.producer_epoch <= 0 or batch != expected:
        raise CorruptRecord(f"A control batch is no marker of coordinator {coordinator_epoch}.")
    return header
