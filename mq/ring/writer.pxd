cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from mq.ring.doorbell cimport Doorbell
from mq.ring.memory cimport RingMemory


@cython.final
cdef class _Message:
    cdef list parts  # memoryviews, which stop their owners from being resized
    cdef Py_ssize_t part_index, part_position, unsent_bytes
    cdef bint spans

    cdef int copy_out(self, uint8_t* target, Py_ssize_t size) except -1


@cython.final
cdef class RingWriter:
    cdef RingMemory ring
    cdef Doorbell reader_bell, own_bell
    cdef object on_bell_due
    cdef bint is_bell_due
    cdef uint64_t tail, restart
    cdef uint64_t claimed_at  # where the record being written starts, past any padding
    cdef bint reserving
    cdef Py_ssize_t reserved_bytes
    cdef object backlog
    cdef readonly Py_ssize_t max_record_bytes, backlog_bytes

    # As `reserve`: where to write the message, or NULL if there is no room.
    cdef uint8_t* reserve_at(self, Py_ssize_t size) except? NULL

    cpdef reserve(self, Py_ssize_t size)
    cpdef commit(self, Py_ssize_t size)
    cpdef abort(self)
    cpdef flush(self)
    cpdef ring_bell(self)

    cdef int _require_no_reservation(self) except -1
    cdef bint _drain(self) except -1
    cdef bint _write(self, _Message message) except -1
    cdef bint _claim(self, Py_ssize_t size) except -1
    cdef Py_ssize_t _payload_position(self) noexcept
    cdef void _put_prefix(self, uint64_t at, uint32_t size, uint32_t following) noexcept
    cdef int _publish(self, Py_ssize_t size, Py_ssize_t following) except -1
