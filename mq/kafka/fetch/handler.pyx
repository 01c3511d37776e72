"""Fetch: a long poll at each shard that has one of the partitions, and one response from them all.

A shard replies with ranges of its files, and passes their descriptors (`mq.protocol.sendfile`).
Once there is enough for a response, the shards that still wait get `EndWait`, so no request stays
open between two fetches.
"""

cimport cython
from libc.math cimport ceil
from libc.stdint cimport int64_t, uint8_t

from mq.kafka.call cimport ApiCall
from mq.kafka.connections.connection cimport Connection
from mq.kafka.fetch.codec cimport NO_SESSION, FetchRequest
from mq.kafka.fetch.session cimport CachedPartition, KafkaFetchSession, ShardSession
from mq.kafka.shard_client cimport ShardClient, ShardPort, ShardRequest
from mq.protocol.wire cimport KIND_SENDFILE_FETCH
from mq.records.memory cimport window
from mq.transport.loop cimport Loop, Timer

from functools import partial

from mq.kafka import pacing
from mq.kafka.call import FileRange
from mq.kafka.error_codes import KafkaError
from mq.kafka.fetch.codec import decode_request, encode_response
from mq.kafka.fetch.files import FileReceiver
from mq.protocol import limits, sendfile
from mq.protocol.errors import Busy, InvalidRequest
from mq.transport.futures import spawn

# How long a fetch that holds a shard's files open goes on waiting for its `min_bytes`.
cdef double MAX_WAIT_WITH_FILES_SECONDS = 5.0

cdef int64_t MAX_FETCH_BYTES = limits.MAX_FETCH_BYTES
cdef Py_ssize_t STEPS_PER_PAUSE = pacing.STEPS_PER_PAUSE
cdef bytes END_WAIT = sendfile.encode(sendfile.EndWait())
cdef bytes CLOSE_SESSION = sendfile.encode(sendfile.CloseSession())


@cython.final
cdef class FetchHandler:
    cdef object _broker
    cdef Loop _loop
    cdef ShardClient _shards
    cdef list _receivers
    cdef dict _sessions

    def __init__(self, broker):
        self._broker, self._loop, self._shards = broker, broker.loop, broker.shards
        self._receivers = [FileReceiver(pair.files_fd) for pair in broker.spec.rings]
        self._sessions = {}

    def serve(self, ApiCall call not None):
        _run(self._begin(call), call.connection, False)

    def _begin(self, ApiCall call):
        cdef Connection connection = call.connection
        request = yield from decode_request(call.read_body(), call.version)
        cdef KafkaFetchSession session = self._sessions.get(connection)
        if session is None:
            session = self._sessions[connection] = KafkaFetchSession()
            connection.on_close(partial(self._close_session, connection))
        find = partial(self._broker.local_leader, self._broker.rights(call), "read")
        try:
            yield from session.begin(request, find)
        except KafkaError as refusal:
            encoding = encode_response(call.version, NO_SESSION, [], refusal.kafka_code)
            call.reply(*pacing.at_once(encoding))
        else:
            _PendingFetch(self, call, request, session).start()

    def _close_session(self, Connection connection):
        """The shards reply to the open polls, which ends a fetch that is under way."""
        for shard in (<KafkaFetchSession>self._sessions.pop(connection)).shards:
            self._send(connection, shard, CLOSE_SESSION, None)

    cdef int _send(self, Connection connection, shard, bytes message, _Poll poll) except -1:
        cdef ShardPort port = self._shards.ports[shard]
        return port.request(connection, KIND_SENDFILE_FETCH, [message], poll)


@cython.final
cdef class _Poll(ShardRequest):
    cdef _PendingFetch fetch
    cdef object shard
    cdef ShardSession session

    cdef int complete(self, const uint8_t* body, Py_ssize_t size) except -1:
        return self.fetch.go_on(self, self.fetch.collect(self, body, size))

    cdef int fail(self, object error) except -1:
        if self.session.is_new() or self.connection.closed:
            self.fetch.fail_all(self.session, error)
            return self.fetch.go_on(self, True)
        self.session.renew()  # The shard has ended the session.
        return self.fetch.poll(self.shard)


@cython.final
cdef class _PendingFetch:
    """Polls each shard again until `_end`, and responds when the last poll has returned."""

    cdef FetchHandler _handler
    cdef Loop _loop
    cdef ApiCall _call
    cdef Connection _connection
    cdef FetchRequest _request
    cdef KafkaFetchSession _session
    cdef double _deadline
    cdef int64_t _lacking_bytes
    cdef bint _is_ending
    cdef set _polled
    cdef list _open_files
    cdef Timer _timer

    def __init__(
        self, FetchHandler handler, ApiCall call, FetchRequest request, KafkaFetchSession session
    ):
        self._handler, self._loop = handler, handler._loop
        self._call, self._connection = call, call.connection
        self._request, self._session = request, session
        self._deadline = self._loop.now + request.max_wait_ms / 1000.0
        self._lacking_bytes = min(request.min_bytes, max(request.max_bytes, 1), MAX_FETCH_BYTES)
        self._is_ending = session.updated or min(request.max_wait_ms, self._lacking_bytes) <= 0
        self._polled = set()
        self._open_files = []

    cdef int start(self) except -1:
        cdef ShardSession session
        for shard, session in self._session.shards.items():
            if session.partitions:
                self.poll(shard)
        if not self._polled:
            self._respond()
        elif not self._is_ending:
            # A shard looks at its clock only a few times a second.
            self._timer = self._loop.after(self._request.max_wait_ms / 1000.0, self._end)
        return 0

    cdef int poll(self, shard) except -1:
        cdef double now = self._loop.now
        cdef double wait_ms = 0 if self._is_ending else max(ceil((self._deadline - now) * 1000), 0)
        cdef _Poll poll = _Poll.__new__(_Poll)
        poll.fetch, poll.shard, poll.session = self, shard, self._session.shards[shard]
        fetch = poll.session.next_request(
            <int64_t>wait_ms, max(self._request.max_bytes, 1), self._request.committed, now
        )
        self._polled.add(shard)
        return self._handler._send(self._connection, shard, sendfile.encode(fetch), poll)

    cdef int go_on(self, _Poll returned, bint is_enough) except -1:
        self._polled.remove(returned.shard)
        if is_enough or self._connection.closed or self._loop.now >= self._deadline:
            self._end()
        if not self._is_ending:
            self.poll(returned.shard)
        elif not self._polled:
            self._respond()
        return 0

    cdef bint collect(self, _Poll poll, const uint8_t* body, Py_ssize_t body_bytes) except -1:
        """True if the client should wait no longer."""
        cdef dict partitions = poll.session.partitions
        cdef CachedPartition cached
        cdef Py_ssize_t start, size
        cdef bint is_full = False
        reply = sendfile.decode_reply(window(body, body_bytes))
        descriptors = None
        if reply.loan is not None:
            receiver = self._handler._receivers[poll.shard]
            files = receiver.take(reply.loan)
            self._open_files.append((receiver, files))
            if not files.is_whole:
                self.fail_all(poll.session, Busy("The listener has too many open files."))
                return True
            descriptors = files.descriptors
            self._deadline = min(self._deadline, self._loop.now + MAX_WAIT_WITH_FILES_SECONDS)
        for partition, offsets in reply.marks:
            cached = partitions[partition]
            cached.offsets = offsets
            self._session.updated[cached] = None
        for batches in reply.batches:
            cached = partitions[batches.partition]
            start, size = batches.position, batches.size
            if batches.file is not None:
                records = FileRange(descriptors[batches.file], start, size)
            elif 0 <= start <= body_bytes and 0 <= size <= body_bytes - start:
                records = body[start : start + size]
            else:
                raise InvalidRequest("A shard's reply names batches that are not in it.")
            self._session.add_records(cached, records, batches.next_offset)
            self._lacking_bytes -= size
            is_full |= size == 0 or cached.size_bytes >= cached.requested.max_bytes
        for partition, failure in reply.failures:
            self._session.fail(partitions[partition], failure.error())
        return is_full or self._lacking_bytes <= 0 or len(reply.failures) > 0

    cdef int fail_all(self, ShardSession session, error) except -1:
        for cached in list(session.partitions.values()):
            self._session.fail(cached, error)
        return 0

    cpdef _end(self):
        if not self._is_ending:
            self._is_ending = True
            for shard in self._polled:
                self._handler._send(self._connection, shard, END_WAIT, None)

    cdef int _respond(self) except -1:
        if self._timer is not None:
            self._timer.cancel()
        return _run(self._reply(), self._connection, True)  # The reply closes the files.

    def _reply(self):
        fetched = yield from self._session.finish(self._request)
        parts = yield from encode_response(self._call.version, self._session.id, fetched)
        self._call.answer(tuple(parts), self._release_files if self._open_files else None)

    def _release_files(self):
        for receiver, files in self._open_files:
            receiver.release(files)


cdef int _run(steps, Connection connection, bint outlives_connection) except -1:
    """Most fetches have too few steps to pause, and need no coroutine."""
    cdef Py_ssize_t taken = 0
    for _ in steps:
        taken += 1
        if taken == STEPS_PER_PAUSE:
            spawn(_run_paced(steps, connection, outlives_connection))
            break
    return 0


async def _run_paced(steps, connection, outlives_connection):
    pacer = pacing.Pacer(connection, outlives_connection=outlives_connection)
    try:
        await pacer.pause()
        await pacer.run(steps)
    except Exception as error:
        connection.fail(error)
