cimport cython
from libc.stdint cimport int64_t


cdef paired(values, keys)


@cython.final
cdef class BufferBudget:
    cdef Py_ssize_t total_bytes, free_bytes
    cdef public Py_ssize_t share_bytes
    cdef public bint closed
    cdef list changed  # batches, each as it is opened, and again if it gets full
    cdef bint sender_is_due  # The session will advance within `linger`, so it needs no waking.

    cdef bint has_room(self, Py_ssize_t size, bint use_reserve) noexcept


cdef class Appender:
    cdef dict batches_by_topic
    cdef object serializer, key_serializer, send_slowly, pump, keep_up
    cdef int64_t kept_up_ms

    cdef _batches_for(self, topic)
    cdef _send(self, topic, value, key, headers, partition, timestamp)
