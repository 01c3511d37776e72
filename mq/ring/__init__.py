"""Shared-memory rings that carry messages between two processes.

A ring has one writer and one reader, each used from one thread. `layout.pxd` draws the memory,
and the `.pyi` stubs document each call.
"""

from mq.ring.files import RingFiles, create_ring
from mq.ring.reader import RingReader
from mq.ring.writer import RingWriter

__all__ = ["RingFiles", "RingReader", "RingWriter", "create_ring"]
