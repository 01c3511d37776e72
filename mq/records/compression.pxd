from libc.stdint cimport uint8_t

from mq.records.batch cimport BatchHeader
from mq.records.framing cimport Span


cdef bytes compress(int codec, const uint8_t* start, Py_ssize_t size)
cdef bytes find_records(const uint8_t* batch, BatchHeader header, Span* records)
