from libc.stdint cimport uint8_t


cdef class BufferView:
    cdef Py_buffer view
    cdef uint8_t* start
    cdef Py_ssize_t size


cdef class PooledBuffer:
    cdef uint8_t* start
    cdef int size_class


cdef BufferView view_readable(object buffer)
cdef BufferView view_writable(object buffer)
cdef object window(const uint8_t* start, Py_ssize_t size)
cdef PooledBuffer take_buffer(Py_ssize_t size)
