from libc.stdint cimport uint8_t

from mq.protocol.wire cimport Header
from mq.ring.reader cimport RingReader
from mq.ring.writer cimport RingWriter
from mq.transport.loop cimport Loop


cdef class RingPort:
    cdef readonly RingWriter writer
    cdef Loop loop
    cdef RingReader _reader
    cdef object _callback
    cdef uint8_t* _reserved  # the envelope that is being written
    cdef Py_ssize_t _reserved_bytes
    cdef bytes _overflow  # holds it, if the ring had no room

    # For a subclass to override. The pointers are valid during the call only.
    cdef int receive(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1

    # The body that `receive` is being given, for Python code.
    cdef object body_view(self)

    # Where to write a body of at most this size. It never fails for lack of room: the message then
    # joins the writer's backlog. `commit` or `abort` it before any other write to this port.
    cdef uint8_t* reserve(
        self, const uint8_t* client, Py_ssize_t client_bytes, Py_ssize_t body_bytes
    ) except NULL

    # Sends what was reserved, under the kind, id and route of `header`, which may be the request's.
    cdef int commit(self, Header header, Py_ssize_t body_bytes) except -1
    cdef int abort(self) except -1

    # Reserves, copies and commits.
    cdef int send(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        const uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1

    cpdef on_room(self)
    cpdef drain(self)
