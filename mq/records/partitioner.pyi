from typing_extensions import Buffer

def murmur2(key: Buffer) -> int:
    """Kafka's hash of a key, unsigned."""

def partition_for(key: Buffer, partition_count: int) -> int:
    """The partition that records with this key go to."""
