cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t

from mq.kafka.body_reader cimport BodyReader


@cython.final
cdef class PartitionRecords:
    cdef readonly int32_t number
    cdef object _owner
    cdef uint8_t* start
    cdef Py_ssize_t size

    # What became of them.
    cdef int16_t code
    cdef int64_t base_offset, log_start_offset
    cdef bytes message

    cpdef set_result(self, int16_t code, int64_t base_offset, int64_t log_start_offset, str message)


@cython.final
cdef class TopicRecords:
    cdef readonly str name
    cdef readonly list partitions


@cython.final
cdef class ProduceRequest:
    cdef int version
    cdef readonly str transactional_id
    cdef readonly int16_t acks
    cdef readonly int32_t timeout_ms
    cdef readonly list topics
    cdef BodyReader _reader
    cdef Py_ssize_t _topics_left, _partitions_left, _room

    cdef int open(self, BodyReader reader, int version) except -1
    cpdef bint decode(self, Py_ssize_t entries) except -1
    cpdef bytes encode_response(self, size_t header_bytes)
    cdef Py_ssize_t _count(self) except -1
    cdef str _nullable_text(self)
    cdef TopicRecords _topic(self)
    cdef PartitionRecords _partition(self)
