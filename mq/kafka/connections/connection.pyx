"""One client's connection: when each request may begin, and its replies in the order asked.

`request_reader.pyx` has the states of reading a request. Backpressure is not reading: the next
request stays in ADMISSION, and all but a few KiB in the socket, while any of these is true.

    Reason                                                      Ends when
    It is not pipelined, and an earlier call is unanswered      that call is answered
    `MAX_CALLS_IN_FLIGHT` calls are unanswered                  the oldest is answered
    A reply is partly unsent                                    the socket has taken it
    The connection is held, by a call that is not pipelined,    each `hold` is released
    a full ring, or too many bytes on their way to the shards

The replies of one turn leave at its end, in one write.
"""

cimport cython

from mq.kafka.connections.buffer_pool cimport SMALL_BYTES
from mq.kafka.connections.request_reader cimport NO_MEMORY, PREFIX

import time

from mq.auth.principals import client_id
from mq.kafka import limits
from mq.protocol.errors import Error, MessageTooLarge

cdef enum:
    API_VERSIONS_KEY = 18  # Its reply has the oldest header in every version, for any client.
    REQUESTS_PER_TURN = 16
    BYTES_PER_TURN = 1 << 20

cdef Py_ssize_t MAX_CALLS_IN_FLIGHT = limits.MAX_CALLS_IN_FLIGHT


@cython.final
cdef class _ApiVersion:
    """What an `Api` says of one version. Most of a connection's requests are like the last."""

    def __init__(self, api, version):
        self.key, self.version, self.name, self.serve = api.key, version, api.name, api.serve
        self.is_pipelined, self.max_bytes = api.pipelined, api.max_bytes
        self.is_flexible = api.flexible_from is not None and version >= api.flexible_from


@cython.final
cdef class Connection:
    def __init__(self, listener, ByteStream stream not None, str host, bytes name):
        self.host = host
        self.client = b""
        self.accepted_at = self._moved_at = time.monotonic()
        self.pauses = listener.pauses
        self.buffers = listener.buffers
        self._listener = listener
        self._loop = listener.loop
        self._slicer = listener.slicer
        self._stream = stream
        self._fd = stream.fileno()
        self._name = name
        self._reader = RequestReader(stream, self.buffers, self)
        self._writer = ResponseWriter(stream)
        self._when_closed = []
        self._wants_bytes = True
        self._proceed_callback, self._send_callback = self._proceed, self._send_replies
        self._loop.watch(self._fd, self._on_ready)

    def on_close(self, callback):
        if self.closed:
            callback()
        else:
            self._when_closed.append(callback)

    def hold(self):
        self._holds += 1
        return self._release_hold

    cdef RequestBuffer keep_body(self):
        """From `Api.serve`: the body stays valid, and reading goes on.

        Unless the result is `None`, give it to `buffers.release_detached` once the body is used.
        """
        return self.buffers.detach(self)

    def close(self, reason=None):
        if self.closed:
            return
        self.closed = True
        self._loop.unwatch(self._fd)
        self._stream.close()
        self._listener.forget(self, reason)
        if self._exclusive_call is not None or not self._holds:
            self._reader.close(self._holds > 0)
        # Or it would keep its body until the garbage collector frees this connection.
        self._exclusive_call = None
        unsent = []
        while self._call_count:
            if (done := self._pop_call().done) is not None:
                unsent.append(done)
        for callback in self._writer.abandon() + unsent + self._when_closed:
            try:
                callback()
            except Exception as error:
                self._listener.log_bug(error)
        self._when_closed.clear()

    def fail(self, error):
        if isinstance(error, (EOFError, ConnectionError)):
            self.close()
        elif isinstance(error, (Error, OSError)):
            self.close(str(error))
        else:
            self._listener.log_bug(error)
            self.close()

    def replied(self, ApiCall call not None):
        if call is self._exclusive_call:
            self._exclusive_call = None
            self._release_hold()
        if not self.closed:
            self._loop.at_end(self._send_callback)
        elif call.done is not None:
            call.done()

    cpdef wake(self):
        self._loop.soon(self._proceed_callback)

    def evict(self):
        if self._exclusive_call is not None or not self._holds:
            self.close("Its request kept memory that others were waiting for.")

    cpdef flush(self):
        cdef ApiCall call
        while self._call_count and self._first_call.parts is not None:
            call = self._pop_call()
            self._writer.add(call.parts, call.done, self._loop.now)
            call.parts, call.done = (), None  # Whoever still has the call need not keep these.
        self._writer.flush()

    cdef ApiCall _pop_call(self):
        cdef ApiCall call = self._first_call
        self._first_call, call.next = call.next, None
        self._call_count -= 1
        if not self._call_count:
            self._last_call = None
        return call

    def expire(self, double now):
        allowed = self._listener.limits
        cdef RequestReader reader = self._reader
        cdef int64_t moved = reader.received_bytes + self._writer.sent_bytes
        cdef bint is_busy = self._call_count or self._holds or reader.state == NO_MEMORY
        if self._writer.has_files_from_before(now - allowed.sendfile_seconds):
            self.close(
                f"It did not take the response to a fetch within {allowed.sendfile_seconds:g} s."
            )
        elif moved != self._moved_bytes or (is_busy and not self._writer.parts):
            self._moved_bytes, self._moved_at = moved, now
        elif now - self._moved_at > allowed.stall_seconds:
            if self._writer.parts:
                self.close(f"It read nothing of its reply for {allowed.stall_seconds:g} s.")
            elif reader.has_begun():
                self.close(f"It stalled for {allowed.stall_seconds:g} s inside a request.")
            elif not self.client or now - self._moved_at > allowed.idle_seconds:
                self.close()

    cpdef _release_hold(self):
        self._holds -= 1
        if not self._holds:
            self._release_buffer()
            if not self._wants_bytes:
                self.wake()

    cdef int _release_buffer(self) except -1:
        return self._reader.close(False) if self.closed else self._reader.release()

    def _on_ready(self):
        self._stream.may_have_bytes = True
        self._proceed()

    cpdef _proceed(self):
        cdef bint wants_bytes
        if self.closed:
            return
        try:
            self.flush()
            wants_bytes = self._read()
        except Exception as error:
            self.fail(error)
        else:
            self._watch(wants_bytes)

    def _send_replies(self):
        if self.closed:
            return
        try:
            self.flush()
        except Exception as error:
            self.fail(error)
        else:
            self._watch(self._wants_bytes)
            if not self._wants_bytes:
                self.wake()

    cdef int _watch(self, bint wants_bytes) except -1:
        if self.closed:
            return 0
        cdef bint wants_room = len(self._writer.parts) > 0 or self._stream.wants_write
        if wants_bytes != self._wants_bytes or wants_room != self._wants_room:
            self._wants_bytes, self._wants_room = wants_bytes, wants_room
            self._loop.watch_for(self._fd, wants_bytes, wants_room)
        if self._writer.memory_bytes != self._noted_unsent_bytes:
            self._noted_unsent_bytes = self._writer.memory_bytes
            self._listener.note_unsent(self, self._noted_unsent_bytes)
        return 0

    cdef bint _read(self) except -1:
        """Begin the requests that have come. False if the next one must wait for something else."""
        cdef RequestReader reader = self._reader
        cdef int64_t enough = reader.received_bytes + BYTES_PER_TURN
        cdef RequestBuffer rest
        for _ in range(REQUESTS_PER_TURN):
            if self.closed or not (reader.has_begun() or self._stream.may_have_bytes):
                return True
            if reader.received_bytes > enough:
                break
            if not self._slicer.admit(self._proceed_callback):
                return True
            if reader.state == PREFIX:
                if not reader.read_prefix():
                    return True
                self._find_api()
            if not self._may_begin():
                reader.pause()
                return False
            rest = reader.read_rest()
            if rest is None:
                return reader.state != NO_MEMORY
            self._begin(rest)
        self.wake()
        return True

    cdef int _find_api(self) except -1:
        cdef RequestReader reader = self._reader
        cdef _ApiVersion api = self._api
        if api is None or api.key != reader.key or api.version != reader.version:
            row = self._listener.find_api(reader.key, reader.version)
            api = self._api = _ApiVersion(row, reader.version)
        if reader.length > api.max_bytes:
            raise MessageTooLarge(
                f"Its {api.name} request has {reader.length:,} bytes, and the limit is "
                f"{api.max_bytes:,}."
            )
        return 0

    cdef bint _may_begin(self) except -1:
        if self._holds or self._writer.parts:
            return False
        return self._call_count < (MAX_CALLS_IN_FLIGHT if self._api.is_pipelined else 1)

    cdef int _begin(self, RequestBuffer rest) except -1:
        cdef _ApiVersion api = self._api
        if not self.client:
            self.client = client_id(self._name, self._stream.key)
            self._listener.note_first_request(self)
        cdef ApiCall call = ApiCall.__new__(ApiCall)
        call.connection, call.version = self, api.version
        call.has_flexible_reply = api.is_flexible and api.key != API_VERSIONS_KEY
        call.read_header(rest, self._reader.rest_bytes, api.is_flexible)
        if self._call_count:
            self._last_call.next = call
        else:
            self._first_call = call
        self._last_call = call
        self._call_count += 1
        self._holds += 1
        if not api.is_pipelined:
            self._exclusive_call = call
            self._holds += 1
            if rest.capacity >= SMALL_BYTES:
                self._listener.note_large_request(call.body_bytes)
        try:
            api.serve(call)
        finally:
            self._holds -= 1
            if not self._holds:
                self._release_buffer()
        return 0
