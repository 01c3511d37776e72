from libc.stdint cimport uint8_t

from mq.protocol.sections cimport FollowerPosition, SectionOpening
from mq.replica.turn cimport Role

cdef enum Phase:
    READY
    FETCHING
    BACKING_OFF


cdef class Follower(Role):
    cdef object _cut
    cdef Phase _phase
    cdef FollowerPosition _reported
    cdef double _retry_at
    cdef str _last_warning
    cdef readonly object lost_tail

    cdef const FollowerPosition* next_position(self) except? NULL
    cdef int receive(self, const SectionOpening* section, ages) except -1
    cdef int _append(self, const uint8_t* batches, Py_ssize_t size, ages) except -1
    cdef bint _must_sync(self) noexcept
