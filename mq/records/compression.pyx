"""The LZ4 frame around a batch's records, and the bound on what one may expand to."""

from mq.records cimport layout
from mq.records.memory cimport window

import lz4.frame

from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.protocol.limits import MAX_BATCH_BYTES

cdef Py_ssize_t MAX_EXPANDED_BYTES = MAX_BATCH_BYTES - layout.AT_RECORDS

cdef enum:
    MAX_LZ4_RATIO = 255  # a match grows by at most this much for each byte that encodes it


cdef bytes compress(const uint8_t* start, Py_ssize_t size):
    # Kafka's Java client cannot read linked blocks.
    return lz4.frame.compress(window(start, size), block_linked=False, store_size=False)


cdef bytes _expand(Span frame):
    """What the frame holds. The size that it claims is not trusted."""
    try:
        expanded, used_bytes, complete = lz4.frame.decompress_chunk(
            lz4.frame.create_decompression_context(),
            window(frame.start, frame.size),
            max_length=min(MAX_EXPANDED_BYTES, frame.size * MAX_LZ4_RATIO) + 1,
        )
    except RuntimeError as error:
        raise CorruptRecord(f"a batch has a damaged LZ4 frame ({error})") from None
    if len(expanded) > MAX_EXPANDED_BYTES:
        raise MessageTooLarge(
            f"a batch expands past the limit of {MAX_BATCH_BYTES} bytes; send smaller batches"
        )
    if not complete or used_bytes != frame.size:
        raise CorruptRecord("a batch and its LZ4 frame do not end together")
    return expanded


cdef bytes find_records(const uint8_t* batch, BatchHeader header, Span* records):
    """Points `records` at the plain records of a whole batch.

    If they had to be expanded it returns the bytes that hold them, for the caller to keep alive.
    """
    cdef int codec = header.attributes & layout.CODEC_MASK
    cdef bytes expanded = None
    records.start = batch + layout.AT_RECORDS
    records.size = header.size - layout.AT_RECORDS
    if codec == layout.CODEC_LZ4:
        expanded = _expand(records[0])
        records.start, records.size = expanded, len(expanded)
    elif codec != layout.CODEC_NONE:
        raise CorruptRecord(f"a batch is compressed with codec {codec}; use LZ4 or none")
    return expanded
