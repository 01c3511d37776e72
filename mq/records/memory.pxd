from libc.stdint cimport uint8_t


cdef class Borrowed:
    cdef Py_buffer view
    cdef uint8_t* start
    cdef Py_ssize_t size


cdef class Block:
    cdef uint8_t* start
    cdef int size_class


cdef Borrowed borrow(object buffer)
cdef Borrowed borrow_writable(object buffer)
cdef object window(const uint8_t* start, Py_ssize_t size)
cdef Block take_block(Py_ssize_t size)
