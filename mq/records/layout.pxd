# Where each byte of a batch is, and how its numbers are written. Kafka's record batch v2:
#
#    0  base offset      8     21  attributes         2     43  producer id     8
#    8  length - 12      4     23  last offset delta  4     51  producer epoch  2
#   12  leader epoch     4     27  base timestamp     8     53  base sequence   4
#   16  magic, 2         1     35  max timestamp      8     57  record count    4
#   17  CRC-32C of 21..  4                                  61  records, plain or compressed
#
# Those are big-endian. A record's numbers are zigzag varints, and a size of -1 means null:
#
#   size | unused byte | timestamp delta | offset delta | key size, key | value size, value
#        | header count | for each header: name size, name, value size, value
#
# A marker is a control batch of one record. Its key is version 0 and the type, 2 bytes each; its
# value is version 0 in 2 bytes and the coordinator's epoch in 4.

from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    AT_BASE_OFFSET = 0
    AT_LENGTH = 8
    AT_LEADER_EPOCH = 12
    AT_MAGIC = 16
    AT_CRC = 17
    AT_ATTRIBUTES = 21
    AT_LAST_OFFSET_DELTA = 23
    AT_BASE_TIMESTAMP = 27
    AT_MAX_TIMESTAMP = 35
    AT_PRODUCER_ID = 43
    AT_PRODUCER_EPOCH = 51
    AT_BASE_SEQUENCE = 53
    AT_COUNT = 57
    AT_RECORDS = 61

    MAGIC = 2

    # The attributes.
    CODEC_MASK = 0x07
    CODEC_NONE = 0
    CODEC_LZ4 = 3
    TRANSACTIONAL = 0x10
    CONTROL = 0x20

    # A marker.
    MARKER_BYTES = 78
    AT_MARKER_TYPE = 68
    MARKER_ABORT = 0
    MARKER_COMMIT = 1

cdef extern from "<endian.h>" nogil:
    uint16_t be16toh(uint16_t)
    uint32_t be32toh(uint32_t)
    uint64_t be64toh(uint64_t)
    uint16_t htobe16(uint16_t)
    uint32_t htobe32(uint32_t)
    uint64_t htobe64(uint64_t)

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*)
    bint subtract_overflows "__builtin_sub_overflow"(int64_t, int64_t, int64_t*)


cdef inline int16_t get16(const uint8_t* at) noexcept nogil:
    cdef uint16_t raw = 0
    memcpy(&raw, at, 2)
    return <int16_t>be16toh(raw)


cdef inline int32_t get32(const uint8_t* at) noexcept nogil:
    cdef uint32_t raw = 0
    memcpy(&raw, at, 4)
    return <int32_t>be32toh(raw)


cdef inline int64_t get64(const uint8_t* at) noexcept nogil:
    cdef uint64_t raw = 0
    memcpy(&raw, at, 8)
    return <int64_t>be64toh(raw)


cdef inline void put16(uint8_t* at, int16_t number) noexcept nogil:
    cdef uint16_t raw = htobe16(<uint16_t>number)
    memcpy(at, &raw, 2)


cdef inline void put32(uint8_t* at, int32_t number) noexcept nogil:
    cdef uint32_t raw = htobe32(<uint32_t>number)
    memcpy(at, &raw, 4)


cdef inline void put64(uint8_t* at, int64_t number) noexcept nogil:
    cdef uint64_t raw = htobe64(<uint64_t>number)
    memcpy(at, &raw, 8)


cdef inline uint64_t zigzag(int64_t number) noexcept nogil:
    return (<uint64_t>number << 1) ^ <uint64_t>(number >> 63)


cdef inline Py_ssize_t varint_size(int64_t number) noexcept nogil:
    cdef uint64_t bits = zigzag(number)
    cdef Py_ssize_t size = 1
    while bits >= 0x80:
        bits >>= 7
        size += 1
    return size


cdef inline uint8_t* put_varint(uint8_t* at, int64_t number) noexcept nogil:
    """Returns the end of what it wrote."""
    cdef uint64_t bits = zigzag(number)
    while bits >= 0x80:
        at[0] = <uint8_t>(bits | 0x80)
        at += 1
        bits >>= 7
    at[0] = <uint8_t>bits
    return at + 1
