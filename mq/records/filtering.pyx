"""Taking records out of a batch. What is left keeps its offsets, its epoch and its sequence."""

from libc.stdint cimport INT64_MIN, int16_t, int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from mq.records cimport layout
from mq.records.batch cimport BatchHeader, seal, whole_header_at
from mq.records.compression cimport compress, find_records
from mq.records.framing cimport RawRecord, Span, take_up_to_headers
from mq.records.offset_map cimport OffsetMap
from mq.records.layout cimport put16, put32, put64
from mq.records.memory cimport PooledBuffer, BufferView, view_readable, take_buffer

from mq.protocol.errors import CorruptRecord

cdef enum:
    NO_TIMESTAMP = -1


cdef struct Kept:
    Py_ssize_t size
    int32_t count
    int64_t max_timestamp


cdef inline int16_t _settled_attributes(BatchHeader header) noexcept:
    """Records that stay are committed for good, so they no longer depend on their marker."""
    if header.attributes & layout.CONTROL:
        return header.attributes
    return header.attributes & ~layout.TRANSACTIONAL


cdef bytearray _assemble(
    const uint8_t* original, BatchHeader header, const uint8_t* records, Kept kept, int codec
):
    cdef bytearray batch = bytearray(layout.AT_RECORDS + kept.size)
    cdef uint8_t* start = batch
    memcpy(start, original, layout.AT_RECORDS)
    memcpy(start + layout.AT_RECORDS, records, kept.size)
    put32(start + layout.AT_LENGTH, len(batch) - layout.AT_LEADER_EPOCH)
    put16(start + layout.AT_ATTRIBUTES, _settled_attributes(header) & ~layout.CODEC_MASK | codec)
    put64(start + layout.AT_MAX_TIMESTAMP, kept.max_timestamp if kept.count else NO_TIMESTAMP)
    put32(start + layout.AT_COUNT, kept.count)
    seal(start, len(batch))
    return batch


def drop_all_records(batch):
    cdef BufferView data = view_readable(batch)
    cdef BatchHeader header = whole_header_at(data.start, data.size)
    return _assemble(data.start, header, data.start, Kept(0, 0, 0), layout.CODEC_NONE)


def drop_obsolete_records(batch, OffsetMap latest not None, int64_t horizon):
    cdef BufferView data = view_readable(batch)
    cdef BatchHeader header = whole_header_at(data.start, data.size)
    if header.control:
        return drop_all_records(batch) if header.count and header.base_offset < horizon else batch

    cdef Span rest, headers
    keep_alive = find_records(data.start, header, &rest)
    cdef PooledBuffer block = take_buffer(rest.size)
    cdef Kept kept = Kept(0, 0, INT64_MIN)
    cdef RawRecord record
    cdef const uint8_t* start = rest.start
    cdef int32_t left = header.count
    cdef int64_t offset
    with nogil:
        while left and take_up_to_headers(&rest, header.base_timestamp, &record, &headers):
            if not 0 <= record.offset_delta <= header.last_offset_delta:
                break
            left -= 1
            offset = header.base_offset + record.offset_delta
            if record.key.start == NULL or not (
                (record.value.start == NULL and offset < horizon)
                or latest.supersedes(record.key, offset)
            ):
                memcpy(block.start + kept.size, start, rest.start - start)
                kept.size += rest.start - start
                kept.count += 1
                kept.max_timestamp = max(kept.max_timestamp, record.timestamp)
            start = rest.start
    if left or rest.size:
        raise CorruptRecord(f"record {header.count - left} of a batch is malformed")
    if kept.count == header.count and not header.transactional:
        return batch

    # The codec stays, since the topic's consumers may have no library for another.
    cdef int codec = header.attributes & layout.CODEC_MASK
    cdef bytes frame
    if header.compressed and kept.count:
        frame = compress(codec, block.start, kept.size)
        if len(frame) < kept.size:
            kept.size = len(frame)
            return _assemble(data.start, header, frame, kept, codec)
    return _assemble(data.start, header, block.start, kept, layout.CODEC_NONE)
