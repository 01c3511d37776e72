cimport cython
from libc.stdint cimport int32_t, int64_t

from mq.records.batch cimport BatchHeader
from mq.records.framing cimport RawRecord, Span
from mq.records.memory cimport BufferView


@cython.final
cdef class RecordCursor:
    cdef BufferView reply  # keeps `batches` alive
    cdef Span batches
    cdef str topic
    cdef int32_t partition
    cdef int64_t next_offset, stop_offset
    cdef int64_t first_timestamp, last_timestamp
    cdef public int64_t gate
    cdef public double open_until
    cdef int64_t handed_offset  # -1 before the first record
    cdef readonly int64_t handed_bytes
    cdef bint closed
    cdef str damage  # what is wrong at `next_offset`, once that is known

    # The batch being read.
    cdef BatchHeader batch
    cdef Py_ssize_t batch_end  # its end in `batches`
    cdef bint is_packed  # it is compressed, and stays so until a record is wanted
    cdef bint is_placed  # although it is packed, a record is known to lie at `next_offset`
    cdef bytes expanded  # holds `unread` if the batch is compressed
    cdef Span unread
    cdef int32_t unread_count
    cdef int64_t last_offset_delta

    # The record to hand out next, parsed but not yet copied.
    cdef bint has_ahead
    cdef RawRecord ahead


cdef RecordCursor open_cursor(
    BufferView reply, Span batches, str topic, int32_t partition, int64_t start_offset
)
cdef int64_t position_of(RecordCursor cursor) except? -1
cdef bint is_exhausted(RecordCursor cursor) except -1
cdef int take_into(RecordCursor cursor, list records, Py_ssize_t most, int64_t max_bytes) except -1
