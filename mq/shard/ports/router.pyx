"""The port of all the clients that come over TCP. The router is trusted with its rings' memory,
so requests are checked and replies are filled where they lie."""

from cpython.buffer cimport PyBUF_WRITE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from mq.process.ring_port cimport RingPort
from mq.protocol.wire cimport KIND_SENDFILE_FETCH, Header, read_header
from mq.records.memory cimport BufferView, view_readable
from mq.replica.dispatch cimport BaseHost

from mq.log import WouldBlock
from mq.shard.ports import table

cdef Py_ssize_t KEY_BYTES = table.KEY_BYTES


cdef class _Rings(RingPort):
    cdef BaseHost host
    cdef bytes key
    cdef object on_sendfile_fetch

    cdef int receive(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        cdef bytes name = PyBytes_FromStringAndSize(NULL, KEY_BYTES + client_bytes)
        memcpy(PyBytes_AS_STRING(name), PyBytes_AS_STRING(self.key), KEY_BYTES)
        memcpy(PyBytes_AS_STRING(name) + KEY_BYTES, client, client_bytes)
        if header.code == KIND_SENDFILE_FETCH and self.on_sendfile_fetch is not None:
            self.on_sendfile_fetch(name, header, self.body_view())
            return 0
        return self.host.serve(name, header, body, body_bytes)


cdef class RouterPort:
    max_cold_reads = 4

    cdef _Rings _rings

    def __init__(self, loop, rings, ports, BaseHost host not None, on_sendfile_fetch=None):
        self._rings = _Rings(loop, rings.requests, rings.replies)
        self._rings.host, self._rings.key = host, ports.add(self)
        self._rings.on_sendfile_fetch = on_sendfile_fetch

    @property
    def has_room(self):
        return not self._rings.writer.backlog_bytes

    def send(self, bytes client not None, bytes header not None, body):
        cdef BufferView data = view_readable(body)
        self._rings.send(
            <const uint8_t*>client + KEY_BYTES,
            len(client) - KEY_BYTES,
            read_header(header, len(header)),
            data.start,
            data.size,
        )

    def send_from_cache(self, caller, response):
        cdef bytes client = caller.client
        cdef Py_ssize_t size = response.size
        cdef uint8_t* body = self._rings.reserve(
            <const uint8_t*>client + KEY_BYTES, len(client) - KEY_BYTES, size
        )
        buffer = PyMemoryView_FromMemory(<char*>body, size, PyBUF_WRITE)
        try:
            size = response.fill(buffer, wait=False)
        except WouldBlock:
            self._rings.abort()
            raise
        self._rings.commit(caller.header, size)

    def drain(self):
        self._rings.drain()
