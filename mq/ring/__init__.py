"""Shared-memory rings that carry messages between two processes.

A ring has one writer and one reader, each used from one thread. `layout.pxd` draws the memory,
and the `.pyi` stubs document each call.
"""

from mq.ring.connection import RingConnection, create_sealed_ring
from mq.ring.files import RingFiles, create_ring
from mq.ring.reader import RingReader
from mq.ring.writer import RingWriter

__all__ = [
    "RingConnection",
    "RingFiles",
    "RingReader",
    "RingWriter",
    "create_ring",
    "create_sealed_ring",
]
