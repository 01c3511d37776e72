def memory_bytes(capacity_bytes: int) -> int:
    """The shared memory that a ring needs. An impossible capacity is `InvalidConfig`."""

def format_ring(fd: int) -> None:
    """Makes zeroed memory an empty ring."""
