"""Native requests to this node's shards, each through its ring pair.

They have no deadline: a shard that dies or hangs takes this process with it.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport UINT32_MAX
from libc.string cimport memcpy

from mq.protocol.wire cimport KIND_CONTROL, KIND_ERROR, Header, new_header

import msgspec

from mq.process.ring_port import envelope_prefix
from mq.protocol.wire import decode_error
from mq.transport.futures import Future


cdef class ShardRequest:
    cdef int complete(self, const uint8_t* body, Py_ssize_t size) except -1:
        """The body is valid during the call only."""
        raise NotImplementedError

    cdef int fail(self, object error) except -1:
        raise NotImplementedError


@cython.final
cdef class _AwaitedRequest(ShardRequest):
    cdef object reply

    cdef int complete(self, const uint8_t* body, Py_ssize_t size) except -1:
        self.reply.settle(body[:size])
        return 0

    cdef int fail(self, object error) except -1:
        self.reply.settle(error)
        return 0


@cython.final
cdef class ShardPort(RingPort):
    def __init__(self, loop, pair, int shard):
        RingPort.__init__(self, loop, pair.replies, pair.requests)
        self._shard = shard
        self._pending = {}
        self._held = []

    cdef int request(
        self, Connection connection, uint8_t kind, list parts, ShardRequest request
    ) except -1:
        """A part lies in a call's body, or never changes. Without a `request`, no reply is awaited.

        If the ring is full the connection is held, so only those who use this shard wait for it.
        """
        cdef bytes client = connection.client
        cdef Py_ssize_t size = 0
        cdef Py_buffer view
        cdef uint8_t* at
        for part in parts:
            size += len(part)
        self._last_id = self._last_id % UINT32_MAX + 1
        if request is not None:
            request.connection = connection
            self._pending[self._last_id] = request
        cdef Header header = new_header(kind, self._last_id, self._shard, size)
        if self.writer.backlog_bytes or size > self.writer.max_record_bytes:
            # The parts wait where they lie, in memory that the pool counts.
            self.writer.send(envelope_prefix(client, header.encode()), *parts)
        else:
            at = self.reserve(client, len(client), size)
            for part in parts:
                PyObject_GetBuffer(part, &view, PyBUF_SIMPLE)
                memcpy(at, view.buf, len(part))
                at += len(part)
                PyBuffer_Release(&view)
            self.commit(header, size)
        if self.writer.backlog_bytes:
            self._held.append(connection.hold())
        elif self._held:  # This request took the backlog along, so the writer will say nothing.
            self.on_room()
        return 0

    cpdef on_room(self):
        held, self._held = self._held, []
        for release in held:
            release()

    cdef int receive(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        cdef ShardRequest request = self._pending.pop(header.request_id, None)
        if request is None:
            return 0
        try:
            if header.code == KIND_ERROR:
                request.fail(decode_error(body[:body_bytes]))
            else:
                request.complete(body, body_bytes)
        except Exception as error:
            request.connection.fail(error)
        return 0


@cython.final
cdef class ShardClient:
    def __init__(self, loop, rings):
        self.ports = [ShardPort(loop, pair, shard) for shard, pair in enumerate(rings)]

    def send(self, Connection connection not None, shard, uint8_t kind, parts):
        (<ShardPort>self.ports[shard]).request(connection, kind, list(parts), None)

    async def ask(self, Connection connection not None, shard, request):
        cdef _AwaitedRequest awaited = _AwaitedRequest()
        awaited.reply = Future()
        parts = [msgspec.json.encode(request)]
        (<ShardPort>self.ports[shard]).request(connection, KIND_CONTROL, parts, awaited)
        return request.decode_reply(await awaited.reply)

    def drain(self):
        for port in self.ports:
            port.drain()
