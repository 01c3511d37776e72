"""Reads a request's fields for the compiled codecs, and never past its end."""

cimport cython
from cpython.unicode cimport PyUnicode_DecodeUTF8

from mq.records.layout cimport get16, get32
from mq.records.memory cimport BufferView, view_writable

from mq.protocol.errors import InvalidRequest


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class BodyReader:
    def __init__(self, body):
        cdef BufferView view = view_writable(body)
        self.owner, self.at, self.left_bytes = view, view.start, view.size

    cdef uint8_t* take(self, Py_ssize_t size) except NULL:
        if not 0 <= size <= self.left_bytes:
            raise InvalidRequest(
                f"Its request has a field of {size:,} bytes where {self.left_bytes:,} are left."
            )
        self.at += size
        self.left_bytes -= size
        return self.at - size

    cdef int int16(self) except? -1:
        return get16(self.take(2))

    cdef int int32(self) except? -1:
        return get32(self.take(4))

    cdef str text(self, Py_ssize_t size):
        try:
            return PyUnicode_DecodeUTF8(<char*>self.take(size), size, NULL)
        except UnicodeDecodeError:
            raise InvalidRequest("Its request has a string that is not UTF-8.") from None


cdef BodyReader reader_of(object owner, uint8_t* start, Py_ssize_t size):
    """The `owner` keeps the bytes where they are."""
    cdef BodyReader reader = BodyReader.__new__(BodyReader)
    reader.owner, reader.at, reader.left_bytes = owner, start, size
    return reader
