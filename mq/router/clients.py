"""The socket that clients connect to, and the bound on what waits there for each of them."""

import weakref
from collections import Counter, deque
from collections.abc import Callable

from mq.cluster.access import connection_of
from mq.cluster.view import View
from mq.protocol import wire
from mq.protocol.errors import Busy, Error
from mq.protocol.wire import Header
from mq.router.identities import Identities
from mq.transport import sockets
from mq.transport.channel import LARGE_FRAME_BYTES, release_sent
from mq.transport.keys import Key
from mq.transport.loop import Loop, Port
from mq.transport.sockets import Context, Frames

_QUEUED_REQUESTS = 8
_QUEUED_REPLIES = 512
_UNSENT_BYTES = 32 << 20
"""ZeroMQ counts messages, which bounds a client's small replies. Large ones are counted here, and
past this many unsent bytes the client is told `Busy` in their place."""

_FORGET_SECONDS = 1.0


class _Unsent:
    """The large replies that ZeroMQ still holds for one client."""

    def __init__(self) -> None:
        self._replies: deque[tuple[weakref.ref[memoryview], int]] = deque()
        self._bytes = 0

    def add(self, body: memoryview) -> memoryview:
        """A copy to send, which counts for as long as it lives."""
        frame = memoryview(body.tobytes())
        self._replies.append((weakref.ref(frame), len(body)))
        self._bytes += len(body)
        return frame

    def size_bytes(self) -> int:
        while self._replies and self._replies[0][0]() is None:
            self._bytes -= self._replies.popleft()[1]
        return self._bytes


class Clients:
    def __init__(
        self,
        loop: Loop,
        context: Context,
        listener_fd: int,
        receive: Callable[[Frames], None],
        key: Key | None,
        view: View,
    ) -> None:
        socket = sockets.router(context, send_queue=_QUEUED_REPLIES, receive_queue=_QUEUED_REQUESTS)
        self.identities = Identities(loop, socket, key, view) if key else None
        sockets.adopt(socket, listener_fd)
        self._port = Port(loop, socket, receive)
        self._unsent: dict[bytes, _Unsent] = {}
        self.refusals: Counter[str] = Counter()
        loop.every(_FORGET_SECONDS, self._forget_sent)

    def name_sender(self, connection: bytes) -> bytes:
        """The client whose request has just been received."""
        if self.identities is None:
            return connection
        return self.identities.client_of(connection, self._port.user_id(), self._port.source_fd())

    def reply(self, client: bytes, header: bytes, body: memoryview) -> None:
        """Send a copy of the body. To a client that has left, or reads nothing, it is dropped."""
        if self.identities:
            client = connection_of(client)
        if len(body) < LARGE_FRAME_BYTES:
            self._port.send(client, header, body)
            return
        release_sent()
        unsent = self._unsent.setdefault(client, _Unsent())
        if unsent.size_bytes() < _UNSENT_BYTES:
            self._port.send(client, header, unsent.add(body))
        else:
            busy = Busy("The client has not read its earlier replies.")
            self.refuse(client, wire.decode_header(header), busy)

    def refuse(self, connection: bytes, request: Header, error: Error) -> None:
        self.refusals[type(error).__name__] += 1
        self._port.send(connection, *request.refusal(error))

    def _forget_sent(self) -> None:
        release_sent()
        self._unsent = {
            client: unsent for client, unsent in self._unsent.items() if unsent.size_bytes()
        }
