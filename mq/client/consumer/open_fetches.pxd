from libc.stdint cimport int64_t

from mq.client.consumer.buffer cimport CompletedFetch
from mq.records.cursor cimport RecordCursor


cdef class OpenFetches:
    cdef readonly RecordCursor iterated
    cdef readonly CompletedFetch _current
    cdef public object iterated_partition, sends
    cdef public bint has_real_clock
    cdef public dict _floors, _list_floors, _last_offsets
    cdef public list _opened
    cdef list following  # in reverse
    cdef int64_t polls

    cdef list open(self, list fetches, list limits, bint singly, double deadline)
    cpdef suspend(self)
    cpdef finish(self)
    cpdef _note_last_offsets(self)
    cdef int64_t last_iterated(self) noexcept
    cdef RecordCursor iterate_next(self)
