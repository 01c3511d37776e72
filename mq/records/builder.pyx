"""Encoding: records go into a batch, in memory from the pool."""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from mq.records cimport layout
from mq.records.batch cimport seal, whole_header_at
from mq.records.compression cimport compress
from mq.records.layout cimport put16, put32, put64, put_varint, subtract_overflows, varint_size
from mq.records.memory cimport BufferView, take_buffer, view_writable

import struct

from mq.protocol import limits

cdef extern from *:
    void __builtin_prefetch(const void*, int for_writing, int locality) noexcept

cdef enum:
    CACHE_LINE_BYTES = 64
    MAX_PREFETCH_BYTES = 2048

RECORD_FRAMING_BYTES = MAX_FRAMING_BYTES

cdef Py_ssize_t MAX_BATCH_BYTES = limits.MAX_BATCH_BYTES


cdef inline uint8_t* _put_field(uint8_t* at, const char* field, Py_ssize_t size) noexcept:
    if field == NULL:
        return put_varint(at, -1)
    at = put_varint(at, size)
    memcpy(at, field, size)
    return at + size


cdef inline void _prefetch(const uint8_t* at, Py_ssize_t size) noexcept:
    """The processor cannot foresee writes to many batches in turn. With 64 of them, fetching the
    next record's room cut a copy of 1,000 B from 226 to 145 ns."""
    cdef Py_ssize_t line
    for line in range(min(size, <Py_ssize_t>MAX_PREFETCH_BYTES) // CACHE_LINE_BYTES + 1):
        __builtin_prefetch(at + line * CACHE_LINE_BYTES, 1, 2)


cdef PooledBuffer _block_for(Py_ssize_t capacity):
    if not layout.AT_RECORDS <= capacity <= MAX_BATCH_BYTES:
        raise ValueError(f"a batch has {layout.AT_RECORDS} to {MAX_BATCH_BYTES} B, not {capacity}")
    return take_buffer(capacity)


cdef BatchBuilder new_builder(Py_ssize_t capacity):
    cdef BatchBuilder builder = BatchBuilder.__new__(BatchBuilder)
    builder.begin(capacity)
    return builder


@cython.final
@cython.no_gc
cdef class BatchBuilder:
    def __init__(self, Py_ssize_t capacity):
        self.begin(capacity)

    cdef int begin(self, Py_ssize_t capacity) except -1:
        self.block = _block_for(capacity)
        self.capacity, self.size, self.count = capacity, layout.AT_RECORDS, 0
        return 0

    cdef bint append_raw(
        self,
        const char* key,
        Py_ssize_t key_size,
        const char* value,
        Py_ssize_t value_size,
        const char* headers,
        Py_ssize_t headers_size,
        int64_t timestamp,
    ) noexcept:
        cdef int64_t timestamp_delta = 0
        if self.block is None:
            return False
        if self.count == 0:
            self.base_timestamp = self.max_timestamp = timestamp
        elif subtract_overflows(timestamp, self.base_timestamp, &timestamp_delta):
            return False
        if headers_size == 0:
            headers, headers_size = b"\0", 1

        # The size of a null field, -1, takes one byte, as 0 does.
        cdef Py_ssize_t body_size = (
            1 + varint_size(timestamp_delta) + varint_size(self.count)
            + varint_size(key_size) + key_size
            + varint_size(value_size) + value_size
            + headers_size
        )
        cdef Py_ssize_t new_size = self.size + varint_size(body_size) + body_size
        if new_size > self.capacity:
            return False

        cdef uint8_t* at = put_varint(self.block.start + self.size, body_size)
        at[0] = 0
        at = put_varint(at + 1, timestamp_delta)
        at = put_varint(at, self.count)
        at = _put_field(at, key, key_size)
        at = _put_field(at, value, value_size)
        memcpy(at, headers, headers_size)
        _prefetch(at + headers_size, min(body_size, self.capacity - new_size))
        self.size = new_size
        self.count += 1
        self.max_timestamp = max(self.max_timestamp, timestamp)
        return True

    def append(self, value, key=None, headers=(), int64_t timestamp=0):
        cdef bytes key_bytes = _as_bytes(key)
        cdef bytes value_bytes = _as_bytes(value)
        cdef bytes encoded = encode_headers(headers)
        return self.append_raw(
            NULL if key is None else <char*>key_bytes,
            0 if key is None else len(key_bytes),
            NULL if value is None else <char*>value_bytes,
            0 if value is None else len(value_bytes),
            encoded,
            len(encoded),
            timestamp,
        )

    cpdef grow(self, Py_ssize_t capacity):
        if self.block is None:
            raise ValueError("a finished batch cannot grow")
        if capacity <= self.capacity:
            return
        cdef PooledBuffer larger = _block_for(capacity)
        memcpy(larger.start, self.block.start, self.size)
        self.block = larger
        self.capacity = capacity

    def finish(self, compression=None):
        cdef Py_ssize_t size
        block = self.finish_block(compression, &size)
        return memoryview(block)[:size]

    cdef PooledBuffer finish_block(self, compression, Py_ssize_t* finished_size):
        if compression is not None and compression != "lz4":
            raise ValueError(f"compression is None or 'lz4', not {compression!r}")
        if self.block is None or self.count == 0:
            raise ValueError("a batch is finished once, with at least one record in it")
        # From here on appends fail, as they must: LZ4 lets other threads run.
        cdef PooledBuffer block = self.block
        self.block = None

        cdef Py_ssize_t size = self.size
        cdef int codec = layout.CODEC_NONE
        cdef bytes frame
        if compression is not None:
            frame = compress(
                layout.CODEC_LZ4, block.start + layout.AT_RECORDS, size - layout.AT_RECORDS
            )
            if layout.AT_RECORDS + len(frame) < size:
                size = layout.AT_RECORDS + len(frame)
                codec = layout.CODEC_LZ4
                block = take_buffer(size)
                memcpy(block.start + layout.AT_RECORDS, <const char*>frame, len(frame))
        _write_header(self, block.start, size, codec)
        finished_size[0] = size
        return block


cdef void _write_header(BatchBuilder batch, uint8_t* start, Py_ssize_t size, int codec) noexcept:
    memset(start, 0, layout.AT_RECORDS)
    put32(start + layout.AT_LENGTH, size - layout.AT_LEADER_EPOCH)
    put32(start + layout.AT_LEADER_EPOCH, -1)
    start[layout.AT_MAGIC] = layout.MAGIC
    put16(start + layout.AT_ATTRIBUTES, codec)
    put32(start + layout.AT_LAST_OFFSET_DELTA, batch.count - 1)
    put64(start + layout.AT_BASE_TIMESTAMP, batch.base_timestamp)
    put64(start + layout.AT_MAX_TIMESTAMP, batch.max_timestamp)
    put32(start + layout.AT_COUNT, batch.count)


cdef int write_producer(
    uint8_t* start, Py_ssize_t size, int64_t producer_id, int16_t epoch, int32_t base_sequence,
    bint transactional,
) except -1:
    cdef int attributes = layout.get16(start + layout.AT_ATTRIBUTES) & ~layout.TRANSACTIONAL
    put16(start + layout.AT_ATTRIBUTES, attributes | (layout.TRANSACTIONAL if transactional else 0))
    put64(start + layout.AT_PRODUCER_ID, producer_id)
    put16(start + layout.AT_PRODUCER_EPOCH, epoch)
    put32(start + layout.AT_BASE_SEQUENCE, base_sequence)
    return seal(start, size)


def set_producer(
    batch, int64_t producer_id, int16_t epoch, int32_t base_sequence, bint transactional=False
):
    cdef BufferView data = view_writable(batch)
    cdef Py_ssize_t size = whole_header_at(data.start, data.size).size
    write_producer(data.start, size, producer_id, epoch, base_sequence, transactional)


def build_marker(producer_id, epoch, *, bint commit, coordinator_epoch, timestamp):
    cdef BatchBuilder builder = BatchBuilder(layout.MARKER_BYTES)
    key = struct.pack(">hh", 0, layout.MARKER_COMMIT if commit else layout.MARKER_ABORT)
    builder.append(struct.pack(">hi", 0, coordinator_epoch), key, (), timestamp)
    cdef PooledBuffer block = builder.block
    marker = builder.finish()
    put16(block.start + layout.AT_ATTRIBUTES, layout.CONTROL)
    set_producer(marker, producer_id, epoch, -1, True)
    return marker


cdef bytes _as_bytes(object field):
    if field is None or type(field) is bytes:
        return field
    if isinstance(field, str):
        return str.encode(field)
    try:
        return bytes(memoryview(field))
    except TypeError:
        raise TypeError(f"expected bytes, str or None, not {type(field).__name__}") from None


cdef bytes _varint(int64_t number):
    cdef uint8_t[10] encoded
    return encoded[: put_varint(encoded, number) - &encoded[0]]


cpdef bytes encode_headers(object headers):
    cdef list parts = []
    cdef Py_ssize_t count = 0
    cdef bytes field
    for pair in headers.items() if hasattr(headers, "items") else headers:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError("headers are a mapping, or a list of (name, value) pairs")
        name, value = pair
        if not isinstance(name, str):
            raise TypeError(f"a header's name is a str, not {type(name).__name__}")
        try:
            fields = _as_bytes(name), _as_bytes(value)
        except TypeError as error:
            raise TypeError(f"header {name!r}: {error}") from None
        for field in fields:
            parts.append(_varint(-1) if field is None else _varint(len(field)) + field)
        count += 1
    return _varint(count) + b"".join(parts) if count else b""
