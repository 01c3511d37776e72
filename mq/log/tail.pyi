from mq.log.reader import FileRangeResult, ReadResult

BATCH_OVERHEAD_BYTES: int

class Tail:
    """Only the loop may touch it."""

    def __init__(self, capacity: int, position: int, base_offset: int) -> None:
        """An empty one, whose first batch will have that place in its segment."""

    @property
    def capacity(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def room_bytes(self) -> int: ...
    def bytes_from(self, position: int) -> memoryview: ...
    def size_from(self, offset: int) -> int:
        """Of the batches here that hold this offset or a later one."""

    def successor(self, capacity: int, kept_bytes: int) -> Tail:
        """A new tail that begins with the last batches of this one, up to so many bytes."""

class TailRead:
    """A read that needs no file. It has the methods of a `LogRead`, and they never fail."""

    @property
    def size(self) -> int: ...
    def into(self, buffer: memoryview | bytearray, wait: bool) -> ReadResult: ...
    def locate(
        self, buffer: memoryview | bytearray, wait: bool, may_share: bool
    ) -> FileRangeResult: ...
    def close(self) -> None: ...
