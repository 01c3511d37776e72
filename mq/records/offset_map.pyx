"""Compaction's table of keys: the latest offset of each, in a fixed amount of memory."""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t

from mq.records.batch cimport BatchHeader, whole_header_at
from mq.records.compression cimport find_records
from mq.records.framing cimport RawRecord, take_up_to_headers
from mq.records.memory cimport view_readable, view_writable
from mq.records.siphash cimport read_word, siphash

import mmap

from mq.protocol.errors import CorruptRecord

BYTES_PER_KEY = sizeof(Slot) * 4 // 3


@cython.final
cdef class OffsetMap:
    def __cinit__(self, int64_t start_offset, Py_ssize_t max_keys, secret):
        cdef BufferView words = view_readable(secret)
        if words.size != sizeof(self.secret) or not 0 <= max_keys < 1 << 32:
            raise ValueError("a table has a secret of 16 bytes, and fewer than 2**32 keys")
        self.secret[0], self.secret[1] = read_word(words.start, 8), read_word(words.start + 8, 8)
        self.room = max_keys
        self.slot_count = max_keys * 4 // 3 + 1  # A free slot ends every search.
        # Unlike malloc's, a mapping's memory is certain to go back to the kernel afterwards.
        zeroed = mmap.mmap(-1, self.slot_count * sizeof(Slot), mmap.MAP_PRIVATE)
        self.memory = view_writable(zeroed)
        self.slots = <Slot*>self.memory.start
        self.next_offset = start_offset
        self.lowest_tombstone = INT64_MAX

    @property
    def first_tombstone(self):
        return None if self.lowest_tombstone == INT64_MAX else self.lowest_tombstone

    def digest(self, key):
        cdef BufferView data = view_readable(key)
        cdef uint64_t digest[2]
        siphash(self.secret, data.start, data.size, digest)
        return int(digest[0]).to_bytes(8, "little") + int(digest[1]).to_bytes(8, "little")

    def note(self, batch):
        cdef BufferView data = view_readable(batch)
        cdef BatchHeader header = whole_header_at(data.start, data.size)
        cdef bint is_marker = header.control
        cdef Span rest, headers
        cdef RawRecord record
        cdef int32_t left = header.count
        cdef int64_t offset
        cdef uint64_t digest[2]
        cdef Slot* slot
        cdef bint is_full = False
        keep_alive = find_records(data.start, header, &rest)
        with nogil:
            while left and take_up_to_headers(&rest, header.base_timestamp, &record, &headers):
                if not 0 <= record.offset_delta <= header.last_offset_delta:
                    break
                left -= 1
                offset = header.base_offset + record.offset_delta
                if offset < self.next_offset or record.key.start == NULL:
                    continue
                if not is_marker:
                    slot = self.find(record.key, digest)
                    if slot.next_offset == 0:
                        if self.room == 0:
                            self.next_offset, is_full = offset, True
                            break
                        self.room -= 1
                        slot.digest[0], slot.digest[1] = digest[0], digest[1]
                    slot.next_offset = offset + 1
                if is_marker or record.value.start == NULL:
                    self.lowest_tombstone = min(self.lowest_tombstone, offset)
        if is_full:
            return False
        if left:
            raise CorruptRecord(f"record {header.count - left} of a batch is malformed")
        self.next_offset = max(self.next_offset, header.next_offset)
        return True

    @cython.cdivision(True)
    cdef Slot* find(self, Span key, uint64_t* digest) noexcept nogil:
        """The key's slot, or the free one in which it belongs."""
        siphash(self.secret, key.start, key.size, digest)
        cdef Slot* slot = self.slots + digest[0] % self.slot_count
        while slot.next_offset and (slot.digest[0] != digest[0] or slot.digest[1] != digest[1]):
            slot += 1
            if slot == self.slots + self.slot_count:
                slot = self.slots
        return slot

    cdef bint supersedes(self, Span key, int64_t offset) noexcept nogil:
        cdef uint64_t digest[2]
        return self.find(key, digest).next_offset > offset + 1
