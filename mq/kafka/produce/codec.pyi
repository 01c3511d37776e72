from typing import Final, final

from mq.kafka.body_reader import BodyReader

MAX_MESSAGE_BYTES: Final = 1000

@final
class PartitionRecords:
    """A buffer of one partition's records, and what became of them. Null records are empty."""

    @property
    def number(self) -> int: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def set_result(
        self, code: int, base_offset: int, log_start_offset: int, message: str | None
    ) -> None: ...

@final
class TopicRecords:
    @property
    def name(self) -> str: ...
    @property
    def partitions(self) -> list[PartitionRecords]: ...

@final
class ProduceRequest:
    """Whatever is malformed raises `InvalidRequest`."""

    def __init__(self, reader: BodyReader, version: int) -> None:
        """Reads the fields before the topics."""
    @property
    def transactional_id(self) -> str | None: ...
    @property
    def acks(self) -> int: ...
    @property
    def timeout_ms(self) -> int: ...
    @property
    def topics(self) -> list[TopicRecords]: ...
    def decode(self, entries: int) -> bool:
        """Reads up to so many more topics and partitions. True once it has read them all."""
    def encode_response(self, header_bytes: int) -> bytes:
        """Gives each partition the result that was last set, after room for a header."""
