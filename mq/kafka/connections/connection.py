"""One client's connection: when each request may begin, and its replies in the order asked.

`request_reader.py` has the states of reading a request. Backpressure is not reading: the next
request stays in ADMISSION, and its body in the socket, while any of these is true.

    Reason                                                      Ends when
    It is not pipelined, and an earlier call is unanswered      that call is answered
    `MAX_CALLS_IN_FLIGHT` calls are unanswered                  the oldest is answered
    A reply is partly unsent                                    the socket has taken it
    The connection is held, by a call that is not pipelined,    each `hold` is released
    a full ring, or too many bytes on their way to the shards
"""

import struct
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from mq.auth.principals import client_id
from mq.kafka import decoding
from mq.kafka.call import ApiCall
from mq.kafka.connections.request_reader import ReadState, RequestPrefix, RequestReader
from mq.kafka.connections.response_writer import ResponseWriter
from mq.kafka.connections.stream import ByteStream
from mq.kafka.limits import MAX_CALLS_IN_FLIGHT
from mq.protocol.errors import Error, InvalidRequest, MessageTooLarge

if TYPE_CHECKING:
    from mq.kafka.apis import Api
    from mq.kafka.connections.listener import KafkaListener

API_VERSIONS_KEY = 18
"""Its reply has the oldest header in every version, so that any client can read it."""

_HEADER = struct.Struct(">ih")
_REQUESTS_PER_TURN = 16
_BYTES_PER_TURN = 1 << 20


class Connection:
    def __init__(
        self, listener: "KafkaListener", stream: ByteStream, host: str, name: bytes
    ) -> None:
        self.host = host
        self.client = b""
        """Who it is to shards, the coordinator and the authorizer. Its first request sets this."""

        self.accepted_at = time.monotonic()
        self.closed = False
        self.pauses = listener.pauses
        self._listener = listener
        self._loop = listener.loop
        self._stream = stream
        self._fd = stream.fileno()
        self._name = name
        self._reader = RequestReader(stream, listener.buffers, self)
        self._writer = ResponseWriter(stream)
        self._api: Api
        """That of the reader's latest prefix."""

        self._calls: deque[ApiCall] = deque()
        self._exclusive_call: ApiCall | None = None
        """The unanswered call that is not pipelined, if there is one. It is one of the holds."""

        self._holds = 0
        """The reasons why the last request's buffer is still needed."""

        self._when_closed: list[Callable[[], object]] = []
        self._interest = True, False
        self._moved_bytes = 0
        self._moved_at = time.monotonic()
        self._loop.watch(self._fd, self._proceed)

    def on_close(self, callback: Callable[[], object]) -> None:
        if self.closed:
            callback()
        else:
            self._when_closed.append(callback)

    def hold(self) -> Callable[[], None]:
        """Until the result is called, once, no request begins and the last one's body is valid."""
        self._holds += 1
        return self._release_hold

    def keep_body(self) -> Callable[[], None]:
        """From `Api.serve`: the body is valid until the result is called, and reading goes on."""
        return self._listener.buffers.detach(self)

    def close(self, reason: str | None = None) -> None:
        """Replies that are not yet sent are dropped. A reason is logged."""
        if self.closed:
            return
        self.closed = True
        self._loop.unwatch(self._fd)
        self._stream.close()
        self._listener.forget(self, reason)
        if self._exclusive_call or not self._holds:
            self._reader.close(in_use=self._holds > 0)
        unsent = [call.done for call in self._calls if call.done]
        self._calls.clear()
        for callback in (*self._writer.abandon(), *unsent, *self._when_closed):
            try:
                callback()
            except Exception as error:
                self._listener.log_bug(error)
        self._when_closed.clear()

    def fail(self, error: Exception) -> None:
        """Close because of whatever serving it has raised."""
        if isinstance(error, EOFError | ConnectionError):
            self.close()
        elif isinstance(error, Error | OSError):
            self.close(str(error))
        else:
            self._listener.log_bug(error)
            self.close()

    def replied(self, call: ApiCall) -> None:
        if call is self._exclusive_call:
            self._exclusive_call = None
            self._release_hold()
        if not self.closed:
            self.wake()
        elif call.done:
            call.done()

    def wake(self) -> None:
        self._loop.soon(self._proceed)

    def evict(self) -> None:
        if self._exclusive_call or not self._holds:
            self.close("Its request kept memory that others were waiting for.")

    def flush(self) -> None:
        calls = self._calls
        while calls and (parts := calls[0].parts) is not None:
            self._writer.add(parts, calls.popleft().done)
        self._writer.flush()

    def expire(self, now: float) -> None:
        """Close it if the peer has kept it waiting for too long. Call this every few seconds."""
        limits, reader = self._listener.limits, self._reader
        moved = reader.received_bytes + self._writer.sent_bytes
        lacks_memory = reader.state is ReadState.NO_MEMORY
        waits_for_us = not self._writer.parts and (self._calls or self._holds or lacks_memory)
        if self._writer.has_files_from_before(now - limits.sendfile_seconds):
            self.close(
                f"It did not take the response to a fetch within {limits.sendfile_seconds:g} s."
            )
        elif moved != self._moved_bytes or waits_for_us:
            self._moved_bytes, self._moved_at = moved, now
        elif now - self._moved_at > limits.stall_seconds:
            if self._writer.parts:
                self.close(f"It read nothing of its reply for {limits.stall_seconds:g} s.")
            elif reader.has_begun:
                self.close(f"It stalled for {limits.stall_seconds:g} s inside a request.")
            elif not self.client or now - self._moved_at > limits.idle_seconds:
                self.close()

    def _release_hold(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._release_buffer()
            self.wake()

    def _release_buffer(self) -> None:
        if self.closed:
            self._reader.close(in_use=False)
        else:
            self._reader.release()

    def _proceed(self) -> None:
        if self.closed:
            return
        try:
            self.flush()
            wants_bytes = self._read()
            # A request that has just waited for the writer is woken only by a writable socket.
            if not self._writer.parts:
                self.flush()
        except Exception as error:
            self.fail(error)
        else:
            if not self.closed:
                self._watch(wants_bytes)

    def _watch(self, wants_bytes: bool) -> None:
        interest = wants_bytes, bool(self._writer.parts) or self._stream.wants_write
        if interest != self._interest:
            self._interest = interest
            self._loop.watch_for(self._fd, *interest)
        self._listener.note_unsent(self, self._writer.memory_bytes)

    def _read(self) -> bool:
        """Begin the requests that have come. False if the next one must wait for something else."""
        reader = self._reader
        enough = reader.received_bytes + _BYTES_PER_TURN
        try:
            for _ in range(_REQUESTS_PER_TURN):
                if self.closed or reader.received_bytes > enough:
                    break
                if not self._listener.slicer.admit(self._proceed):
                    return True
                if reader.state is ReadState.PREFIX:
                    self._api = self._find(reader.read_prefix())
                if not self._may_begin(self._api):
                    reader.pause()
                    return False
                if (rest := reader.read_rest()) is None:
                    return False
                self._begin(self._api, reader.prefix.version, rest)
                if not (reader.has_begun or self._stream.has_pending):
                    return True
        except BlockingIOError:
            return True
        self.wake()
        return True

    def _find(self, prefix: RequestPrefix) -> "Api":
        api = self._listener.find_api(prefix.key, prefix.version)
        if prefix.length > api.max_bytes:
            raise MessageTooLarge(
                f"Its {api.name} request has {prefix.length:,} bytes, and the limit is "
                f"{api.max_bytes:,}."
            )
        return api

    def _may_begin(self, api: "Api") -> bool:
        if self._holds or self._writer.parts:
            return False
        return len(self._calls) < (MAX_CALLS_IN_FLIGHT if api.pipelined else 1)

    def _begin(self, api: "Api", version: int, rest: memoryview) -> None:
        if not self.client:
            self.client = client_id(self._name, self._stream.key)
            self._listener.note_first_request(self)
        correlation_id, name_bytes = _HEADER.unpack_from(rest)
        body_at = _HEADER.size + max(name_bytes, 0)
        if body_at > len(rest):
            raise InvalidRequest(f"Its {api.name} request ends inside the header.")
        name = rest[_HEADER.size : body_at].tobytes()
        flexible = api.flexible_from is not None and version >= api.flexible_from
        if flexible:
            body_at = decoding.skip_tagged_fields(rest, body_at)
        flexible_reply = flexible and api.key != API_VERSIONS_KEY
        call = ApiCall(
            self, version, correlation_id, name, rest[body_at:], flexible_reply=flexible_reply
        )
        self._calls.append(call)
        self._holds += 1
        if not api.pipelined:
            self._exclusive_call = call
            self._holds += 1
        try:
            api.serve(call)
        finally:
            self._holds -= 1
            if not self._holds:
                self._release_buffer()
