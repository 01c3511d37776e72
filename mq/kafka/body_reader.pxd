cimport cython
from libc.stdint cimport uint8_t


@cython.final
cdef class BodyReader:
    cdef object owner
    cdef uint8_t* at
    cdef Py_ssize_t left_bytes

    cdef uint8_t* take(self, Py_ssize_t size) except NULL
    cdef int int16(self) except? -1
    cdef int int32(self) except? -1
    cdef str text(self, Py_ssize_t size)


cdef BodyReader reader_of(object owner, uint8_t* start, Py_ssize_t size)
