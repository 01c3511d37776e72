from collections.abc import Callable
from typing import Any, Generic, Self, final

from mq.client.producer.arguments import Field, K, V
from mq.client.producer.delivery import BatchResult, Delivery
from mq.records import BatchBuilder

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
class OpenBatch:
    """An open batch, as far as `send` needs to know it. It is never empty."""

    @property
    def builder(self) -> BatchBuilder: ...
    @property
    def result(self) -> BatchResult: ...
    @property
    def number(self) -> int:
        """Its partition."""
    @property
    def pinned(self) -> list[int]:
        """The indexes of the records that have a key and yet named their partition."""

@final
class BufferBudget:
    """A producer's `buffer_bytes`. A batch takes its builder's capacity from it.

    Sending threads take bytes and fill `opened`. The accumulator drains that, and releases them.
    """

    share_bytes: int
    """The most that a batch takes before its records need it."""
    sender_is_due: bool
    """Whether the session will advance within `linger`, so `send` need not wake it."""
    closed: bool
    """Whether `send` must leave every record to the accumulator."""
    def __new__(cls, total_bytes: int) -> Self: ...
    @property
    def opened(self) -> list[OpenBatch]: ...
    def take_opened(self) -> list[OpenBatch]:
        """The batches opened since the last call."""
    def release(self, size: int) -> None: ...

@final
class TopicBatches:
    """One topic's open batches. Any thread may open, grow and fill them at any time.

    The accumulator drains them, in the session's turns.
    """

    sticky: int
    """The partition for records without a key."""
    max_record_bytes: int
    needs_key: bool
    def __new__(cls, budget: BufferBudget, new_result: Callable[[int], BatchResult]) -> Self: ...
    def resize(self, count: int) -> None:
        """Sets the number of partitions. Nothing more is added to those beyond it."""
    def append(self, record: PendingRecord, number: int, use_reserve: bool) -> Delivery | None:
        """Adds a record, unless the partition's open batch or the budget is full."""
    def close(self, batch: OpenBatch) -> None:
        """Takes a batch out of reach of `send`."""

class Appender(Generic[K, V]):
    """The compiled base of `Producer`. It calls `pump` when the session should take a turn."""

    def __init__(
        self,
        batches_by_topic: dict[str, TopicBatches],
        serializer: Callable[[V], Field] | None,
        key_serializer: Callable[[K], Field] | None,
        send_slowly: Callable[[str, PendingRecord], Delivery],
        pump: Callable[[], object],
    ) -> None: ...
    send: Any
    send_many: Any
    """`Producer` has their signatures."""
