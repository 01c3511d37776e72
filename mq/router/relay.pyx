"""The router's steady path: requests from the socket into the shards' rings, and replies back.

It reads headers, never records, and bounds what waits here in either direction. One thread runs all
of it; ZeroMQ's own threads move the bytes.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy, strcmp

from mq.process.ring_port cimport RingPort
from mq.protocol.wire cimport HEADER_SIZE, Header, read_header
from mq.transport.channel cimport LARGE_FRAME_BYTES, Channel, release_sent
from mq.transport.zmq_port cimport Receiver, ZmqPort

from collections import Counter

from mq.protocol.errors import Busy, Error, InvalidRequest
from mq.protocol.wire import UNREADABLE
from mq.transport.curve import CONNECTION_ID_BYTES

cdef enum:
    # The frames of a request. The socket itself puts the first before what the client sent.
    CONNECTION = 0
    HEADER = 1
    BODY = 2

    # What may wait for room in one shard's ring. A ROUTER socket cannot pause a single client, so
    # beyond this requests are turned away.
    BACKLOG_BYTES = 16 << 20

    # Fetches and light producers still get in when heavy ones are turned away.
    SMALL_REQUEST_BYTES = 16 << 10
    SMALL_BACKLOG_BYTES = 36 << 20

    # ZeroMQ counts messages, which bounds a client's small replies. Large ones are counted here,
    # and past this many unsent bytes the client is told `Busy` in their place.
    UNSENT_BYTES = 32 << 20

    # For all clients together. Past the first limit each client gets one large reply at a time.
    # Past the second none gets any, until those that do not read have been dropped.
    ALL_UNSENT_BYTES = 64 << 20
    MOST_UNSENT_BYTES = 192 << 20

cdef Py_ssize_t connection_id_bytes = CONNECTION_ID_BYTES


@cython.final
cdef class _Identity:
    """What the authenticator made of a connection's id and key."""

    cdef bytes connection, key, client


@cython.final
cdef class Relay(Receiver):
    cdef readonly list shards
    cdef readonly object refusals
    cdef ZmqPort clients
    cdef int node_id
    cdef object authenticator, serve
    cdef dict identities  # by descriptor
    cdef dict unsent  # by connection, the bytes of the large replies that ZeroMQ still holds
    cdef Py_ssize_t all_unsent_bytes

    def __init__(self, loop, node_id, rings, authenticator, serve):
        self.node_id, self.authenticator, self.serve = node_id, authenticator, serve
        self.shards = [_ShardPort(loop, pair, self) for pair in rings]
        self.refusals = Counter()
        self.identities, self.unsent = {}, {}

    def reply_through(self, ZmqPort clients not None):
        self.clients = clients

    def forget_identities(self):
        self.identities.clear()

    # Requests.

    cdef int receive(self, Channel request) except -1:
        cdef Header header = None
        cdef bytes client = None  # On an open cluster the connection's id serves.
        cdef Py_ssize_t body_bytes
        try:
            header = read_header(request.frame_data(HEADER), request.frame_size(HEADER))
            if self.authenticator is not None:
                client = self._identify(request)
            header.check_size()
            body_bytes = request.message_bytes - request.frame_size(CONNECTION) - HEADER_SIZE
            if body_bytes != header.body_bytes:
                raise InvalidRequest(
                    f"The header promises {header.body_bytes:,} bytes, but {body_bytes:,} follow."
                )
            if header.route < len(self.shards):
                self._to_shard(client, header, request)
            else:
                client = client or request.copy_frame(CONNECTION)
                self.serve(client, header, request.take_frames()[BODY:])
        except Error as error:
            self._refuse(request.copy_frame(CONNECTION), header or UNREADABLE, error)
        return 0

    cdef bytes _identify(self, Channel request):
        """A descriptor may have passed to another connection, so each request's key is compared."""
        cdef _Identity known = self.identities.get(request.fd)
        cdef const char* key = request.user_id()
        cdef Py_ssize_t size = request.frame_size(CONNECTION)
        if (
            known is None
            or len(known.connection) != size
            or memcmp(<char*>known.connection, request.frame_data(CONNECTION), size)
            or strcmp(known.key, key)
        ):
            self.identities.pop(request.fd, None)
            known = _Identity()
            known.connection, known.key = request.copy_frame(CONNECTION), key
            known.client = self.authenticator.client_of(known.connection, key.decode(), request.fd)
            self.identities[request.fd] = known
        return known.client

    cdef int _to_shard(self, bytes client, Header header, Channel request) except -1:
        cdef RingPort shard = <RingPort>self.shards[header.route]
        cdef bint is_small = header.body_bytes <= SMALL_REQUEST_BYTES
        cdef Py_ssize_t number, size
        cdef uint8_t* body
        if shard.writer.backlog_bytes >= (SMALL_BACKLOG_BYTES if is_small else BACKLOG_BYTES):
            raise Busy(f"Shard {header.route} of node {self.node_id} has more than it can take.")
        if client is None:
            size = request.frame_size(CONNECTION)
            body = shard.reserve(request.frame_data(CONNECTION), size, header.body_bytes)
        else:
            body = shard.reserve(client, len(client), header.body_bytes)
        for number in range(BODY, request.frame_count):
            size = request.frame_size(number)
            memcpy(body, request.frame_data(number), size)
            body += size
        return shard.commit(header, header.body_bytes)

    # Replies.

    def reply(self, bytes client not None, Header header not None, bytes body not None):
        self._reply(client, len(client), header, body, len(body))

    cdef int _reply(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        const uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        cdef Channel channel = self.clients.sender()
        cdef uint8_t[HEADER_SIZE] encoded
        cdef _LargeReply large = None
        if self.authenticator is not None:  # The client's id begins with its connection's.
            client_bytes = min(client_bytes, connection_id_bytes)
        if body_bytes >= LARGE_FRAME_BYTES:
            connection = client[:client_bytes]
            busy = self._why_busy(connection)
            if busy is not None:
                return self._refuse(connection, header, busy)
            large = _LargeReply(self, connection, body[:body_bytes])
        if channel.send_copy(client, client_bytes, True):
            header.write_reply(encoded, body_bytes)
            channel.send_copy(encoded, HEADER_SIZE, True)
            if large is None:
                channel.send_copy(body, body_bytes, False)
            else:
                channel.send_frame(large, False)
        return 0

    cdef object _why_busy(self, bytes connection):
        """The error that takes the place of a large reply, or None."""
        release_sent()
        cdef Py_ssize_t share = UNSENT_BYTES if self.all_unsent_bytes < ALL_UNSENT_BYTES else 1
        if self.unsent.get(connection, 0) >= share:
            return Busy("The client has not read its earlier replies.")
        if self.all_unsent_bytes >= MOST_UNSENT_BYTES:
            return Busy("The node's clients have not read their earlier replies.")
        return None

    cdef int _refuse(self, bytes connection, Header request, error) except -1:
        self.refusals[type(error).__name__] += 1
        self.clients.send(connection, *request.refusal(error))
        return 0

    cdef int _count_unsent(self, bytes connection, Py_ssize_t size) except -1:
        self.all_unsent_bytes += size
        size += self.unsent.pop(connection, 0)
        if size:
            self.unsent[connection] = size
        return 0


@cython.final
@cython.no_gc
cdef class _LargeReply:
    """A body that counts as unsent for as long as ZeroMQ refers to it."""

    cdef Relay relay
    cdef bytes connection, body

    def __cinit__(self, Relay relay, bytes connection, bytes body):
        self.relay, self.connection, self.body = relay, connection, body
        relay._count_unsent(connection, len(body))

    def __dealloc__(self):
        self.relay._count_unsent(self.connection, -len(self.body))

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <char*>self.body, len(self.body), 1, flags)


@cython.final
cdef class _ShardPort(RingPort):
    cdef Relay relay

    def __init__(self, loop, rings, Relay relay):
        RingPort.__init__(self, loop, rings.replies, rings.requests)
        self.relay = relay

    cdef int receive(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        return self.relay._reply(client, client_bytes, header, body, body_bytes)
