from libc.stdint cimport int64_t

from mq.client.runtime.session cimport Session


cdef class Prefetcher:
    cdef readonly list ready
    cdef readonly Py_ssize_t ready_bytes
    cdef readonly object failed
    cdef readonly bint ends
    cdef public object key_order
    cdef readonly Session _session
    cdef readonly object _until_time, _window_end
    cdef readonly dict _shards
    cdef public object _unserved
    cdef public double _unserved_since, _plan_at
    cdef public bint _awaits_room
    cdef bint is_started
    cdef object connected
    cdef int64_t metadata_version, turns

    cpdef start(self)
    cpdef retire(self)
    cpdef _replan(self)
    cdef double unserved_since(self) except? -1
