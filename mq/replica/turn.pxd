from libc.stdint cimport int32_t

from mq.log.append cimport BaseLog


cdef class BaseContext:
    cdef public object clock, storage, space, metrics, view, authorizer
    cdef public list effects
    cdef public dict changed, roles
    cdef list advanced
    cdef double _now
    cdef object _wall_ms

    cdef double now(self) except? -1
    cdef object now_ms(self)
    cdef void end_turn(self) noexcept


cdef class Role:
    cdef public BaseContext _context
    cdef public BaseLog log
    cdef public object state
    cdef object partition
    cdef int32_t leader_epoch
    cdef bint is_advanced

    cdef int note_advance(self) except -1
    cdef int synced(self) except -1


cdef int observe(latencies, double seconds) except -1
