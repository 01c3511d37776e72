cimport cython


cdef class Link:
    cdef LinkedList owner
    cdef Link before, after

    cdef void unlink(self) noexcept


@cython.final
cdef class LinkedList:
    cdef Link first, last

    cdef void append(self, Link link) noexcept
    cdef void clear(self) noexcept
