# cython: cdivision=True
"""Which partition a key belongs to: the same one that Kafka's Java client picks."""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from mq.records.memory cimport BufferView, view_readable

cdef extern from "<endian.h>" nogil:
    uint32_t le32toh(uint32_t)

cdef uint32_t SEED = 0x9747B28CU
cdef uint32_t MULTIPLIER = 0x5BD1E995U


cdef uint32_t murmur2_raw(const char* key, Py_ssize_t size) noexcept nogil:
    cdef uint32_t state = SEED ^ <uint32_t>size
    cdef uint32_t word = 0
    cdef Py_ssize_t i
    while size >= 4:
        memcpy(&word, key, 4)
        word = le32toh(word) * MULTIPLIER
        word = (word ^ (word >> 24)) * MULTIPLIER
        state = (state * MULTIPLIER) ^ word
        key += 4
        size -= 4
    if size > 0:
        for i in range(size):
            state ^= <uint32_t><uint8_t>key[i] << (8 * i)
        state *= MULTIPLIER
    state = (state ^ (state >> 13)) * MULTIPLIER
    return state ^ (state >> 15)


cdef int32_t partition_for_raw(
    const char* key, Py_ssize_t size, int32_t partition_count
) noexcept nogil:
    return <int32_t>(murmur2_raw(key, size) & 0x7FFFFFFF) % partition_count


def murmur2(key):
    cdef BufferView data = view_readable(key)
    return murmur2_raw(<const char*>data.start, data.size)


def partition_for(key, int32_t partition_count):
    cdef BufferView data = view_readable(key)
    if partition_count < 1:
        raise ValueError(f"a topic cannot have {partition_count} partitions")
    return partition_for_raw(<const char*>data.start, data.size, partition_count)
