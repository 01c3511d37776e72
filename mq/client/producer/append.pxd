from libc.stdint cimport int64_t


cdef paired(values, keys)


cdef class Appender:
    cdef dict batches_by_topic
    cdef object serializer, key_serializer, send_slowly, pump
    cdef int64_t pumped_ms

    cdef _batches_for(self, topic)
    cdef _send(self, topic, value, key, headers, partition, timestamp)
