from typing import NamedTuple

from mq.log.gaps import Gaps
from mq.log.transaction_index import TransactionIndex

INTERVAL_BYTES: int
"""A batch gets an entry if it starts this far past the last one: 768 KiB per GiB at most."""

ENTRY_BYTES: int
NO_TIMESTAMP: int

class IndexEntry(NamedTuple):
    offset: int
    position: int
    timestamp: int

class Index:
    """In memory, every batch after the last entry has one too, so reads of the tail are exact."""

    aborted: TransactionIndex
    gaps: Gaps
    """These two have files of their own, but are loaded, rebuilt and dropped with the index."""

    def __init__(self, base_offset: int, stored: bytes = b"") -> None:
        """The entry at position 0 is implied, and never stored."""

    @property
    def entries(self) -> int: ...
    @property
    def crc(self) -> int: ...
    def add(self, offset: int, position: int, timestamp: int) -> None:
        """Note the start of a batch other than the first."""

    def encode(self, first: int = 0) -> bytes:
        """The stored entries, without the `first` ones."""

    def up_to(self, size: int) -> Index:
        """The stored entries of a segment that is cut to this size."""

    def before_offset(self, offset: int) -> IndexEntry:
        """The batch that holds `offset` starts here, or less than an interval later."""

    def before_position(self, position: int) -> IndexEntry:
        """The last entry at or before this byte."""

    def before_time(self, timestamp: int) -> IndexEntry:
        """The last entry with only earlier timestamps before it."""
