cimport cython
from libc.stdint cimport uint8_t, uint64_t

from mq.ring.doorbell cimport Doorbell
from mq.ring.layout cimport Prefix
from mq.ring.memory cimport RingMemory


@cython.final
cdef class RingReader:
    cdef RingMemory ring
    cdef Doorbell own_bell, writer_bell
    cdef uint64_t max_message_bytes
    cdef object allocate
    cdef uint64_t head

    # The message that `peek` found: in the record at the head, or else in `assembly`.
    cdef bint holding
    cdef Prefix prefix  # a private copy, which cannot change after it is checked
    cdef object assembly  # a memoryview
    cdef uint64_t missing_bytes  # of `assembly`

    # As `peek`: where the message lies, or NULL if there is none.
    cdef uint8_t* peek_at(self, Py_ssize_t* size) except? NULL

    cpdef peek(self)
    cpdef release(self)
    cpdef take(self)
    cpdef bint sleep(self) except -1
    cpdef wake(self)

    cdef bint _find_record(self) except -1
    cdef void _read_prefix(self, uint64_t at) noexcept
    cdef Py_ssize_t _payload_position(self) noexcept
    cdef int _assemble(self) except -1
    cdef int _free_record(self) except -1
