from typing import final

from mq.kafka.connections.connection import Connection
from mq.kafka.produce.unknown_producers import UnknownProducers
from mq.kafka.shard_client import ShardClient
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.records import BatchHeader
from mq.transport.loop import Loop

@final
class QueuedBatch:
    """It is acknowledged or refused, once."""

    @property
    def partition(self) -> PartitionId: ...
    @property
    def header(self) -> BatchHeader: ...
    @property
    def transactional_id(self) -> str | None: ...
    @property
    def arrived_at(self) -> float: ...
    @property
    def error(self) -> Error | None:
        """Why the shard did not take it, when it last returned."""
    def acknowledge(self) -> None: ...
    def refuse(self, error: Error) -> None: ...

@final
class DueQueues:
    def __init__(self, loop: Loop, shards: ShardClient) -> None: ...

class ShardQueue:
    """A subclass has `recover` and `give_up`."""

    def __init__(
        self,
        due: DueQueues,
        connection: Connection,
        shard: int,
        unknown_producers: UnknownProducers,
    ) -> None: ...
    @property
    def connection(self) -> Connection: ...
    @property
    def unknown_producers(self) -> UnknownProducers: ...
    @property
    def queued(self) -> list[QueuedBatch]:
        """Those that are not out, the next to go first."""
    def recover(self, returned: list[QueuedBatch]) -> None:
        """Settle each batch or queue it again, and then or later `resume`. Called when one has an
        error, or while the connection has a producer that a partition does not know."""
    def give_up(self, partitions: list[PartitionId]) -> None:
        """Refuse what is queued for them, since a transaction's client no longer waits for it."""
    def resume(self) -> None: ...
