"""What a shard looks inside a batch for: to admit it, and to find a time in it."""

from libc.stdint cimport INT64_MIN, int32_t, int64_t

from mq.records cimport layout
from mq.records.batch cimport BatchHeader, seal, verified_header_at
from mq.records.compression cimport find_records
from mq.records.framing cimport RawRecord, Span, take_record
from mq.records.memory cimport BufferView, view_readable, view_writable

from mq.protocol.errors import CorruptRecord, MessageTooLarge, MissingKey


cdef int _check_header(BatchHeader header, Py_ssize_t received_bytes) except -1:
    if header.size != received_bytes:
        raise CorruptRecord(f"a batch of {header.size} bytes came in an entry of {received_bytes}")
    cdef int allowed = layout.CODEC_MASK | (layout.TRANSACTIONAL if header.producer_id >= 0 else 0)
    if header.attributes & ~allowed:
        raise CorruptRecord(
            f"a batch has the attributes {header.attributes & 0xFFFF:#06x}, "
            "but a producer may set only the codec and, if it has an id, the transactional flag"
        )
    if header.count - 1 != header.last_offset_delta:
        raise CorruptRecord(
            f"a batch claims {header.count} records "
            f"but {header.next_offset - header.base_offset} offsets"
        )
    # Without an id the other two mean nothing, and some Kafka clients leave them at 0.
    if header.producer_id >= 0 and (header.producer_epoch < 0 or header.base_sequence < 0):
        raise CorruptRecord(
            f"a batch has producer id {header.producer_id}, epoch {header.producer_epoch} and "
            f"sequence {header.base_sequence}; with an id, neither may be negative"
        )
    return 0


cdef int64_t _check_records(
    BatchHeader header, Span rest, Py_ssize_t max_record_bytes, bint needs_keys
) except? -1:
    """Returns their latest timestamp."""
    cdef RawRecord record
    cdef int64_t max_timestamp = INT64_MIN
    cdef Py_ssize_t size
    cdef int32_t index
    for index in range(header.count):
        if not take_record(&rest, header.base_timestamp, &record) or record.offset_delta != index:
            raise CorruptRecord(f"record {index} of a batch is malformed")
        if needs_keys and record.key.start == NULL:
            raise MissingKey(
                "a record has no key, and the topic is compacted, so it keeps the latest record "
                "of each key; give every record a key, or set cleanup.policy=delete"
            )
        size = record.key.size + record.value.size + record.headers.size
        if size > max_record_bytes:
            raise MessageTooLarge(
                f"a record of {size} bytes is above the topic's limit of {max_record_bytes}; "
                "send less, or raise max.message.bytes"
            )
        max_timestamp = max(max_timestamp, record.timestamp)
    if rest.size > 0:
        raise CorruptRecord(f"a batch has {rest.size} bytes after its last record")
    return max_timestamp


cdef BatchHeader check_batch(
    uint8_t* start,
    Py_ssize_t size,
    Py_ssize_t max_record_bytes,
    bint needs_keys,
    Py_ssize_t* expanded_bytes,
):
    """`check_produced`, for a batch in writable memory."""
    cdef BatchHeader header = verified_header_at(start, size)
    cdef Span records
    _check_header(header, size)
    keep_alive = find_records(start, header, &records)
    cdef int64_t max_timestamp = _check_records(header, records, max_record_bytes, needs_keys)
    if max_timestamp != header.max_timestamp:
        # Searches by time rely on it, and some Kafka clients leave it for the broker to fill in.
        layout.put64(start + layout.AT_MAX_TIMESTAMP, max_timestamp)
        header.max_timestamp = max_timestamp
        seal(start, size)
    expanded_bytes[0] = layout.AT_RECORDS + records.size
    return header


def check_produced(batch, Py_ssize_t max_record_bytes, bint needs_keys=False):
    cdef BufferView data = view_writable(batch)
    cdef Py_ssize_t expanded_bytes = 0
    header = check_batch(data.start, data.size, max_record_bytes, needs_keys, &expanded_bytes)
    return header, expanded_bytes


def first_at_or_after(batch, int64_t timestamp, int64_t from_offset=0):
    cdef BufferView data = view_readable(batch)
    cdef BatchHeader header = verified_header_at(data.start, data.size)
    cdef Span rest
    cdef RawRecord record
    cdef int32_t index
    keep_alive = find_records(data.start, header, &rest)
    for index in range(header.count):
        if not take_record(&rest, header.base_timestamp, &record):
            raise CorruptRecord(f"record {index} of a batch is malformed")
        offset = header.base_offset + record.offset_delta
        if record.timestamp >= timestamp and offset >= from_offset:
            return offset
    return None
