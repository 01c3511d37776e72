cimport cython
from libc.stdint cimport int16_t, int64_t

from mq.kafka.call cimport ApiCall
from mq.kafka.connections.buffer_pool cimport BufferPool, RequestBuffer
from mq.kafka.connections.request_reader cimport RequestReader
from mq.kafka.connections.response_writer cimport ResponseWriter
from mq.kafka.connections.stream cimport ByteStream
from mq.kafka.connections.time_slicer cimport TimeSlicer
from mq.transport.loop cimport Loop


@cython.final
cdef class _ApiVersion:
    cdef int16_t key, version
    cdef object name, serve
    cdef bint is_pipelined, is_flexible
    cdef Py_ssize_t max_bytes


@cython.final
cdef class Connection:
    cdef readonly str host
    cdef readonly bytes client
    cdef readonly double accepted_at
    cdef readonly bint closed
    cdef readonly object pauses
    cdef BufferPool buffers

    cdef object _listener
    cdef Loop _loop
    cdef TimeSlicer _slicer
    cdef ByteStream _stream
    cdef int _fd
    cdef bytes _name
    cdef RequestReader _reader
    cdef ResponseWriter _writer
    cdef _ApiVersion _api  # That of the reader's latest prefix.
    cdef ApiCall _first_call, _last_call  # Of those whose replies have yet to go to the writer.
    cdef Py_ssize_t _call_count
    cdef ApiCall _exclusive_call  # The unanswered call that is not pipelined. It is a hold.
    cdef Py_ssize_t _holds  # The reasons why the last request's buffer is still needed.
    cdef list _when_closed
    cdef bint _wants_bytes, _wants_room  # What the loop watches the socket for.
    cdef int64_t _noted_unsent_bytes, _moved_bytes
    cdef double _moved_at
    cdef object _proceed_callback, _send_callback  # Bound once, since the loop gets them often.

    cpdef flush(self)
    cdef ApiCall _pop_call(self)
    cpdef wake(self)
    cdef RequestBuffer keep_body(self)
    cpdef _release_hold(self)
    cdef int _release_buffer(self) except -1
    cpdef _proceed(self)
    cdef int _watch(self, bint wants_bytes) except -1
    cdef bint _read(self) except -1
    cdef int _find_api(self) except -1
    cdef bint _may_begin(self) except -1
    cdef int _begin(self, RequestBuffer rest) except -1
