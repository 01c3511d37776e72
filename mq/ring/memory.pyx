"""A ring's shared memory: its size, its version, and one end's mapping of it."""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER

from mq.ring cimport layout

import mmap
import os
import sys

from mq.protocol.errors import InvalidConfig, InvalidRequest, UnsupportedVersion

MIN_CAPACITY_BYTES = 64
MAX_CAPACITY_BYTES = 1 << 30


def memory_bytes(capacity_bytes):
    _check_capacity(capacity_bytes)
    return layout.AT_DATA + capacity_bytes


def format_ring(fd):
    os.pwrite(fd, int(layout.VERSION).to_bytes(8, sys.byteorder), layout.AT_VERSION)


cdef _check_capacity(capacity_bytes):
    if not MIN_CAPACITY_BYTES <= capacity_bytes <= MAX_CAPACITY_BYTES or capacity_bytes % 8:
        raise InvalidConfig(
            f"a ring cannot hold {capacity_bytes} bytes; "
            f"choose a multiple of 8 from {MIN_CAPACITY_BYTES} to {MAX_CAPACITY_BYTES}"
        )


cdef object damaged(str detail):
    return InvalidRequest(f"a ring is damaged and must be replaced: {detail}")


@cython.final
cdef class RingMemory:
    """The mapping lasts as long as this object or any slice of its view."""

    def __cinit__(self, int fd):
        whole = memoryview(mmap.mmap(fd, 0))
        _check_capacity(len(whole) - layout.AT_DATA)
        cdef uint8_t* start = <uint8_t*>PyMemoryView_GET_BUFFER(whole).buf
        version = layout.load(<uint64_t*>(start + layout.AT_VERSION))
        if version != layout.VERSION:
            raise UnsupportedVersion(
                f"a ring has layout version {version}, but this release knows {layout.VERSION}; "
                "run one release of mq at both its ends"
            )
        self.view = whole[layout.AT_DATA :]
        self.data = start + layout.AT_DATA
        self.capacity = len(self.view)
        self.version = <uint64_t*>(start + layout.AT_VERSION)
        self.tail = <uint64_t*>(start + layout.AT_TAIL)
        self.restart = <uint64_t*>(start + layout.AT_RESTART)
        self.head = <uint64_t*>(start + layout.AT_HEAD)
        self.reader_sleeps = <uint64_t*>(start + layout.AT_READER_SLEEPS)
        self.writer_sleeps = <uint64_t*>(start + layout.AT_WRITER_SLEEPS)

    cdef int discard(self) except -1:
        # The version goes first, so a reader can tell whether what it copied was still there.
        layout.store(self.version, 0)
        self.view.obj.madvise(mmap.MADV_REMOVE)
        return 0

    def fill(self):
        cdef uint64_t tail = layout.load(self.tail)
        cdef uint64_t head = max(layout.load(self.head), layout.load(self.restart))
        return min((tail - head) / self.capacity, 1.0) if head < tail else 0.0
