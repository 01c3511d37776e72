"""When a producer that a partition does not know may go on from the middle of its sequence.

A partition forgets an idle producer, and a topic that is made again never knew it. Kafka then takes
any sequence, and so lets a producer's second batch overtake its first. Here the batch is refused
once. Clients retry their oldest batch first, so if it comes again and no earlier one has been
refused in between, by a shard or by the listener, it may resume the sequence.
"""

from mq.protocol.errors import Error, UnknownProducer
from mq.protocol.metadata import PartitionId
from mq.records import BatchHeader

_SEQUENCES = 1 << 31


class UnknownProducers:
    """Those of one connection. Tell it of every refusal that is sent to the client."""

    def __init__(self) -> None:
        self.earliest: dict[PartitionId, BatchHeader] = {}
        """The batch that may resume, in each partition that has one."""

    def may_resume(self, partition: PartitionId, header: BatchHeader) -> bool:
        return partition in self.earliest and self._distance(partition, header) == 0

    def note_refusal(self, partition: PartitionId, header: BatchHeader, error: Error) -> None:
        distance = self._distance(partition, header)
        if distance is not None and distance < _SEQUENCES // 2:
            return  # It is the noted batch, or a later one.
        if isinstance(error, UnknownProducer):
            self.earliest[partition] = header
        else:
            self.forget(partition)

    def forget(self, partition: PartitionId) -> None:
        self.earliest.pop(partition, None)

    def _distance(self, partition: PartitionId, header: BatchHeader) -> int | None:
        """How far the sequence is ahead of the noted one, if that is of its producer and epoch."""
        noted = self.earliest.get(partition)
        producer = header.producer_id, header.producer_epoch
        if noted is None or (noted.producer_id, noted.producer_epoch) != producer:
            return None
        return (header.base_sequence - noted.base_sequence) % _SEQUENCES
