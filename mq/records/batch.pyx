"""Batches seen from outside: their headers, their CRCs, and walks from one to the next."""

cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX, uint32_t

from mq.records cimport layout
from mq.records.layout cimport get16, get32, get64, put32, put64
from mq.records.memory cimport BufferView, view_readable, view_writable, window

from fastcrc.crc32 import iscsi as crc32c

from mq.protocol import limits
from mq.protocol.errors import CorruptRecord

HEADER_BYTES = layout.AT_RECORDS

cdef Py_ssize_t MAX_BATCH_BYTES = limits.MAX_BATCH_BYTES
cdef int64_t MAX_BASE_OFFSET = INT64_MAX - INT32_MAX - 1  # so that no offset overflows


@cython.final
@cython.freelist(8)
cdef class BatchHeader:
    @property
    def compressed(self):
        return self.attributes & layout.CODEC_MASK != layout.CODEC_NONE

    @property
    def codec(self):
        return self.attributes & layout.CODEC_MASK

    @property
    def transactional(self):
        return self.attributes & layout.TRANSACTIONAL != 0

    @property
    def control(self):
        return self.attributes & layout.CONTROL != 0

    def __repr__(self):
        return f"<BatchHeader of offsets {self.base_offset}..{self.next_offset - 1}, {self.size} B>"


@cython.final
cdef class Scan:
    cdef readonly Py_ssize_t length
    cdef readonly object next_offset
    cdef readonly bint damaged

    def __repr__(self):
        return f"Scan(length={self.length}, next_offset={self.next_offset}, damaged={self.damaged})"


cdef inline Py_ssize_t _size(const uint8_t* start) noexcept:
    return <Py_ssize_t>get32(start + layout.AT_LENGTH) + layout.AT_LEADER_EPOCH


cdef inline int64_t _next_offset(const uint8_t* start) noexcept:
    return get64(start + layout.AT_BASE_OFFSET) + get32(start + layout.AT_LAST_OFFSET_DELTA) + 1


cdef str _flaw(const uint8_t* start):
    """Why these 61 bytes cannot be a header, if they cannot."""
    if start[layout.AT_MAGIC] != layout.MAGIC:
        return f"its format is version {start[layout.AT_MAGIC]}, and mq reads only version 2"
    if not layout.AT_RECORDS <= _size(start) <= MAX_BATCH_BYTES:
        return f"it claims a size of {_size(start)} bytes"
    if not 0 <= get64(start + layout.AT_BASE_OFFSET) <= MAX_BASE_OFFSET:
        return f"it claims the offset {get64(start + layout.AT_BASE_OFFSET)}"
    if get32(start + layout.AT_COUNT) < 0 or get32(start + layout.AT_LAST_OFFSET_DELTA) < 0:
        return "it claims a negative number of records"
    return None


cdef uint32_t checksum(const uint8_t* start, Py_ssize_t size) except? 0:
    return crc32c(window(start, size))


cdef uint32_t _crc(const uint8_t* start, Py_ssize_t size) except? 0:
    return checksum(start + layout.AT_ATTRIBUTES, size - layout.AT_ATTRIBUTES)


cdef bint _crc_matches(const uint8_t* start, Py_ssize_t size) except -1:
    return _crc(start, size) == <uint32_t>get32(start + layout.AT_CRC)


cdef int seal(uint8_t* start, Py_ssize_t size) except -1:
    put32(start + layout.AT_CRC, <int32_t>_crc(start, size))
    return 0


cdef BatchHeader header_at(const uint8_t* start, Py_ssize_t available):
    if available < layout.AT_RECORDS:
        raise CorruptRecord(f"a batch ends after {available} bytes, inside its header")
    flaw = _flaw(start)
    if flaw is not None:
        raise CorruptRecord(f"a batch has a damaged header: {flaw}")
    cdef BatchHeader header = BatchHeader.__new__(BatchHeader)
    header.base_offset = get64(start + layout.AT_BASE_OFFSET)
    header.size = _size(start)
    header.leader_epoch = get32(start + layout.AT_LEADER_EPOCH)
    header.attributes = get16(start + layout.AT_ATTRIBUTES)
    header.last_offset_delta = get32(start + layout.AT_LAST_OFFSET_DELTA)
    header.next_offset = _next_offset(start)
    header.base_timestamp = get64(start + layout.AT_BASE_TIMESTAMP)
    header.max_timestamp = get64(start + layout.AT_MAX_TIMESTAMP)
    header.producer_id = get64(start + layout.AT_PRODUCER_ID)
    header.producer_epoch = get16(start + layout.AT_PRODUCER_EPOCH)
    header.base_sequence = get32(start + layout.AT_BASE_SEQUENCE)
    header.count = get32(start + layout.AT_COUNT)
    if header.attributes & layout.CONTROL and header.size == layout.MARKER_BYTES <= available:
        header.aborts = get16(start + layout.AT_MARKER_TYPE) == layout.MARKER_ABORT
    return header


cdef BatchHeader whole_header_at(const uint8_t* start, Py_ssize_t available):
    cdef BatchHeader header = header_at(start, available)
    if header.size > available:
        raise CorruptRecord(f"a batch of {header.size} bytes ends after {available}")
    return header


cdef BatchHeader verified_header_at(const uint8_t* start, Py_ssize_t available):
    """The header of a batch that is all there and passes its CRC."""
    cdef BatchHeader header = whole_header_at(start, available)
    if not _crc_matches(start, header.size):
        raise CorruptRecord("a batch fails its CRC, so its bytes have changed since it was made")
    return header


def read_header(buffer, Py_ssize_t position=0):
    cdef BufferView data = view_readable(buffer)
    if position < 0:
        raise ValueError(f"position {position} is negative")
    position = min(position, data.size)
    return header_at(data.start + position, data.size - position)


def stamp(batch, int64_t base_offset, int32_t leader_epoch):
    cdef BufferView data = view_writable(batch)
    if data.size < layout.AT_RECORDS:
        raise CorruptRecord(f"a batch ends after {data.size} bytes, inside its header")
    put64(data.start + layout.AT_BASE_OFFSET, base_offset)
    put32(data.start + layout.AT_LEADER_EPOCH, leader_epoch)


def scan(buffer, int64_t below=INT64_MAX):
    cdef BufferView data = view_readable(buffer)
    cdef Scan found = Scan.__new__(Scan)
    cdef int64_t next_offset = 0
    cdef const uint8_t* start
    cdef Py_ssize_t size
    while next_offset < below and data.size - found.length >= layout.AT_RECORDS:
        start = data.start + found.length
        if _flaw(start) is not None or get64(start + layout.AT_BASE_OFFSET) < next_offset:
            found.damaged = True
            break
        size = _size(start)
        if get64(start + layout.AT_BASE_OFFSET) >= below or size > data.size - found.length:
            break
        # The CRC comes first, or a damaged offset delta could pass for having reached `below`.
        if not _crc_matches(start, size):
            found.damaged = True
            break
        if _next_offset(start) > below:
            break
        next_offset = _next_offset(start)
        found.length += size
    if found.length > 0:
        found.next_offset = next_offset
    return found


def headers(buffer):
    cdef BufferView data = view_readable(buffer)
    cdef Py_ssize_t position = 0
    cdef BatchHeader header
    cdef list found = []
    while data.size - position >= layout.AT_RECORDS:
        header = header_at(data.start + position, data.size - position)
        position += header.size
        if position <= data.size:
            found.append(header)
    return found


def skip_to(buffer, int64_t offset):
    cdef BufferView data = view_readable(buffer)
    cdef Py_ssize_t position = 0
    cdef BatchHeader header
    while data.size - position >= layout.AT_RECORDS:
        header = header_at(data.start + position, data.size - position)
        if header.next_offset > offset:
            break
        position += header.size
    return position
