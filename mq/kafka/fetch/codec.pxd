cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t

cdef enum:
    NO_SESSION = 0
    NEW_SESSION_EPOCH = 0
    NO_SESSION_EPOCH = -1


@cython.final
cdef class FetchPosition:
    cdef readonly int32_t leader_epoch, max_bytes
    cdef readonly int64_t offset


@cython.final
cdef class FetchRequest:
    cdef readonly int32_t max_wait_ms, min_bytes, max_bytes, session_id, session_epoch
    cdef readonly bint committed
    cdef readonly dict partitions
    cdef readonly list forgotten


@cython.final
cdef class FetchedPartition:
    cdef readonly str topic
    cdef readonly int32_t number
    cdef readonly int16_t code
    cdef readonly object offsets
    cdef readonly list records


cdef FetchPosition new_position(int32_t leader_epoch, int64_t offset, int32_t max_bytes)
