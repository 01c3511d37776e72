from collections.abc import Iterator
from typing import NamedTuple

from mq.log.log import Log
from mq.log.segment import LogState

BLOCK_BYTES: int
MAX_PADDING_BYTES: int

class Frame:
    """The journal's one write in flight. It is built anew for each."""

    @property
    def size(self) -> int: ...
    @property
    def is_empty(self) -> bool: ...
    def build(self, queue: list[Log], lap: int, number: int, ends: dict[LogState, int]) -> None:
        """Take from the queue as many logs as fit, and note in `ends` how far each is taken."""

    def padded(self, padding_bytes: int) -> memoryview:
        """What to write, with so many zeros after it."""

    def succeed(self) -> None:
        """It is on the disk: tell its logs."""

    def fail(self) -> None:
        """Have its logs sync their own segments."""

def decline(queue: list[Log]) -> None:
    """Empty the queue, and have its logs sync their own segments."""

class JournalEntry(NamedTuple):
    topic_id: int
    partition: int
    tag: int
    segment_offset: int
    position: int
    next_offset: int
    batches: bytes
    is_sound: bool

class FrameReader:
    """The entries of one file, without those of a torn last frame."""

    def __init__(self, contents: bytes | memoryview, lap: int | None) -> None:
        """Without a lap it takes the first frame's. Should that be an earlier one, the file has
        had no frame since, and its entries are in their segments already."""

    def __iter__(self) -> Iterator[JournalEntry]: ...
    @property
    def lost_entries(self) -> bool:
        """After the last entry: whether damage has hidden others, which may be of any log."""
