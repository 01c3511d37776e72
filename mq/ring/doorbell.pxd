from libc.stdint cimport int64_t, uint64_t


cdef class Doorbell:
    cdef int fd
    cdef object socket  # in place of the eventfd
    cdef uint64_t* sleeps
    cdef bint announced
    cdef int64_t rings_due  # taken up by the other side, but not yet read from the eventfd

    cdef int announce(self) except -1
    cdef int withdraw(self) except -1
    cdef int ring(self) except -1


cdef Doorbell open_doorbell(object bell, uint64_t* sleeps)
