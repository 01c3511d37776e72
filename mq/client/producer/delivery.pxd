cimport cython
from libc.stdint cimport int32_t, int64_t


cdef class Delivery:
    cdef object batch_result
    cdef int64_t timestamp
    cdef int32_t index


@cython.final
cdef class BulkDelivery(Delivery):
    cdef list ranges  # its records, as `RecordRange`s
    cdef dict latest  # by batch result, the range that may still grow

    cdef include_last(self, Delivery delivery)
