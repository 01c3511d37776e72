from typing import Final, final

from mq.kafka.body_reader import BodyReader
from mq.kafka.call import FileRange
from mq.kafka.pacing import Steps
from mq.protocol.sendfile import LogOffsets

VERSIONS: Final[range]

@final
class FetchPosition:
    @property
    def leader_epoch(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def max_bytes(self) -> int: ...

@final
class FetchRequest:
    @property
    def max_wait_ms(self) -> int: ...
    @property
    def min_bytes(self) -> int: ...
    @property
    def max_bytes(self) -> int: ...
    @property
    def committed(self) -> bool: ...
    @property
    def session_id(self) -> int: ...
    @property
    def session_epoch(self) -> int: ...
    @property
    def partitions(self) -> dict[tuple[str, int], FetchPosition]: ...
    @property
    def forgotten(self) -> list[tuple[str, int]]: ...

@final
class FetchedPartition:
    def __init__(
        self,
        topic: str,
        number: int,
        code: int,
        offsets: LogOffsets,
        records: list[bytes | FileRange],
    ) -> None: ...

def decode_request(reader: BodyReader, version: int) -> Steps[FetchRequest]:
    """Whatever is malformed raises `InvalidRequest`."""

def encode_response(
    version: int, session_id: int, partitions: list[FetchedPartition], code: int = 0
) -> Steps[list[bytearray | bytes | FileRange]]:
    """The parts of a response. Neighbours of one topic share its entry."""
