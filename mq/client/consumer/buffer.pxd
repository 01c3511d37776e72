cimport cython
from libc.stdint cimport int32_t, int64_t

from mq.records.cursor cimport RecordCursor
from mq.records.framing cimport Span
from mq.records.memory cimport BufferView


cpdef enum FetchState:
    FAILED = 1
    LOCATING
    PAUSED
    HELD
    FINISHED
    FETCHING


cdef class BufferedPartition:
    cdef readonly str topic_name
    cdef readonly int32_t number
    cdef readonly object id, buffered
    cdef public object offset, first_end, stop, barrier, failure
    cdef int32_t epoch  # `last_epoch`, or NO_EPOCH
    cdef public int64_t turn
    cdef public bint paused, is_held, is_starting

    cdef FetchState state(self) except *
    cdef int64_t next_to_return(self) except? -1
    cdef CompletedFetch add(
        self, BufferView reply, Span batches, int64_t next_offset, until, window
    )


@cython.final
cdef class CompletedFetch:
    cdef readonly BufferedPartition partition
    cdef readonly RecordCursor cursor
    cdef readonly int64_t first_offset, next_offset
    cdef int32_t epoch  # `epoch_before`, or NO_EPOCH
