from collections.abc import Callable
from typing import Final, Literal, TypeAlias, final

from mq.client.net.metadata import MetadataCache, PartitionLeader
from mq.client.producer.delivery import BatchResult
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.records import BatchBuilder

@final
class ProducerBatch:
    queue: Final[PartitionQueue]
    result: Final[BatchResult]
    count: Final[int]
    pinned: list[int]
    """The indexes of the records that have a key and yet named their partition."""
    held_bytes: int
    """What it takes of the buffer."""
    @property
    def data(self) -> memoryview:
        """While it is sealed and unresolved."""
    @property
    def is_resolved(self) -> bool: ...
    def part(
        self,
        queue: PartitionQueue,
        result: BatchResult,
        builder: BatchBuilder,
        compression: Literal["lz4"] | None,
    ) -> ProducerBatch:
        """A sealed batch of some of its records, with its place in the order and its deadline."""

class PartitionQueue:
    topic: Final[TopicInfo]
    partition: PartitionId
    leader: Final[PartitionLeader | None]
    placed_for: Final[int]
    """The number of partitions over which keys were spread when they were put here."""
    open: Final[ProducerBatch | None]
    last_error: Error | None
    """The most informative one since a batch last succeeded."""
    is_transactional: bool
    def __init__(self, topic: TopicInfo, number: int, metadata: MetadataCache) -> None: ...
    @property
    def is_intact(self) -> bool: ...
    @property
    def is_settled(self) -> bool:
        """Whether none of its unresolved batches can be in the log."""
    def follow(self, topic: TopicInfo, placed_for: int, is_outgrown: bool) -> None: ...
    def set_leader(self, leader: PartitionLeader | None) -> None: ...
    def may_send(self) -> bool: ...
    def must_join_transaction(self) -> bool:
        """Whether its batches must wait for the partition to join a transaction. It asks if so."""
    def unresolved(self) -> list[ProducerBatch]: ...
    def add_sealed(self, batch: ProducerBatch) -> None: ...
    def reset(self, placed_for: int) -> None:
        """Empty a settled queue. Its sequence goes on as if the batches had never been numbered."""
    def on_reply(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        """Take in an attempt's result. True if it is final, so that the batch is to be resolved."""
    def resolve(self, batch: ProducerBatch, succeeded: bool) -> None: ...
    def break_sequence(self) -> None: ...
    def _number_under(self, producer_id: int, epoch: int) -> None: ...

QueueFactory: TypeAlias = Callable[[TopicInfo, int, MetadataCache], PartitionQueue]
