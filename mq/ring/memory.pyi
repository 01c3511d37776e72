from typing import Self, final

def memory_bytes(capacity_bytes: int) -> int:
    """The shared memory that a ring needs. An impossible capacity is `InvalidConfig`."""

def format_ring(fd: int) -> None:
    """Makes zeroed memory an empty ring."""

@final
class RingMemory:
    """A mapping of a ring."""

    def __new__(cls, fd: int) -> Self: ...
    def fill(self) -> float:
        """The share of the ring that the reader has yet to release. Any process may look."""
