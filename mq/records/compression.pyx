"""The way from a batch to its plain records and back. `codecs.py` has the formats."""

from mq.records cimport layout
from mq.records.memory cimport window

from mq.protocol.errors import CorruptRecord
from mq.records.codecs import CODECS


cdef bytes compress(int codec, const uint8_t* start, Py_ssize_t size):
    return CODECS[codec].compress(window(start, size))


cdef bytes find_records(const uint8_t* batch, BatchHeader header, Span* records):
    """Points `records` at the plain records of a whole batch.

    If they had to be expanded it returns the bytes that hold them, for the caller to keep alive.
    """
    cdef int codec = header.attributes & layout.CODEC_MASK
    records.start = batch + layout.AT_RECORDS
    records.size = header.size - layout.AT_RECORDS
    if codec == layout.CODEC_NONE:
        return None
    if codec not in CODECS:
        raise CorruptRecord(f"a batch is compressed with codec {codec}, which mq does not know")
    cdef bytes expanded = CODECS[codec].expand(window(records.start, records.size))
    records.start, records.size = expanded, len(expanded)
    return expanded
