cimport cython
from libc.stdint cimport int32_t, int64_t

from mq.client.runtime.session cimport Completion


@cython.final
cdef class BatchResult(Completion):
    cdef public object topic, partition, wait, base_offset, error, read_by
    cdef public Py_ssize_t count
    cdef set shown  # Most results need neither, so each is None until it has a member.
    cdef list callbacks
    # If the batch was split when its topic grew: each record's new result and its index there.
    # This one is then done once all those parts are, and has the first of their errors.
    cdef list moved_to
    cdef Py_ssize_t open_parts
    cdef BatchResult whole  # Until it is done, the result that this one was split from.

    cdef int finish(self, due_callbacks) except -1
    cdef receipt(self, int32_t index, int64_t timestamp)
    cpdef show_error(self, first, count)
    cdef add_callback(self, callback, delivery)
    cdef _call(self, callback, delivery)


cdef BatchResult new_result(topic, wait, partition)


cdef class Delivery:
    cdef BatchResult batch_result
    cdef int64_t timestamp
    cdef int32_t index

    cpdef bint done(self) except -1
    cpdef exception(self, timeout=*)
    cpdef result(self, timeout=*)
    cpdef add_done_callback(self, callback)


cdef class BulkDelivery(Delivery):
    cdef list ranges  # its records, as `RecordRange`s
    cdef dict latest  # by batch result, the range that may still grow

    cdef include_last(self, Delivery delivery)
