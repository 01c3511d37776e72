from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, final

from mq.client.net.requests import Requests
from mq.client.producer.arguments import Field, K, V
from mq.client.producer.delivery import BatchResult, Delivery
from mq.client.producer.partition_queue import PartitionQueue

@final
class PendingRecord:
    """A record on the slow path, with its own copy of the data."""

    def __new__(
        cls,
        value: bytes | None,
        key: bytes | None,
        headers: bytes,
        partition: int | None,
        timestamp: int,
    ) -> Self:
        """`headers` comes from `encode_headers`."""
    @property
    def key(self) -> bytes | None: ...
    @property
    def size(self) -> int:
        """What counts against `max.message.bytes`."""
    def partition_among(self, partition_count: int) -> int | None:
        """The partition asked for, or the key's, or `None` if any will do."""

@final
class BufferBudget:
    """A producer's `buffer_bytes`. A batch takes its builder's capacity from it.

    Sending threads take bytes and list the batches that they open or fill up. `BatchBuffer` takes
    those in, and gives the bytes back.
    """

    share_bytes: int
    """The most that a batch takes before its records need it."""
    closed: bool
    """Whether `send` must leave every record to the accumulator."""
    def __new__(cls, total_bytes: int) -> Self: ...

@final
class TopicBatches:
    """One topic's open batches. Any thread may open, grow and fill them at any time.

    The accumulator drains them, in the session's turns.
    """

    sticky: int
    """The partition for records without a key."""
    max_record_bytes: int
    needs_key: bool
    def __new__(
        cls,
        name: str,
        budget: BufferBudget,
        requests: Requests,
        wait: Callable[[BatchResult, float], object],
    ) -> Self: ...
    def set_queues(self, queues: Sequence[PartitionQueue]) -> None:
        """Those of its partitions. Nothing more is added to any other."""
    def append(self, record: PendingRecord) -> Delivery | None:
        """Adds a record, unless the budget is full or its partition has no queue."""

class Appender(Generic[K, V]):
    """The compiled base of `Producer`.

    It calls `pump` when the session should take a turn, and `keep_up` now and then when busy.
    """

    def __init__(
        self,
        batches_by_topic: dict[str, TopicBatches],
        serializer: Callable[[V], Field] | None,
        key_serializer: Callable[[K], Field] | None,
        send_slowly: Callable[[str, PendingRecord], Delivery],
        pump: Callable[[], object],
        keep_up: Callable[[], object],
    ) -> None: ...
    send: Any
    send_many: Any
    """`Producer` has their signatures."""
