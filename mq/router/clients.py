"""The socket that clients connect to, and the bound on what waits there for each of them."""

import weakref
from collections import Counter
from collections.abc import Callable

from mq.auth.principals import connection_of
from mq.protocol import wire
from mq.protocol.errors import Busy, Error
from mq.protocol.view import View
from mq.protocol.wire import Header
from mq.router.authentication import ClientAuthenticator
from mq.transport import sockets
from mq.transport.channel import LARGE_FRAME_BYTES, release_sent
from mq.transport.keys import Key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from mq.transport.sockets import Context, Frames

_QUEUED_REQUESTS = 8
_QUEUED_REPLIES = 512
_UNSENT_BYTES = 32 << 20
"""ZeroMQ counts messages, which bounds a client's small replies. Large ones are counted here, and
past this many unsent bytes the client is told `Busy` in their place."""

_ALL_UNSENT_BYTES = 64 << 20
_MOST_UNSENT_BYTES = 192 << 20
"""With the first for all clients together, each gets one large reply at a time. With the second,
none, until those that do not read have been dropped."""

_MOST_UNREAD_BYTES = 256 << 20
"""Small replies too, which cannot be refused once their requests have been carried out."""

_RELEASE_SECONDS = 1.0


class Clients:
    def __init__(
        self,
        loop: Loop,
        context: Context,
        listener_fd: int,
        receive: Callable[[Frames], None],
        key: Key | None,
        view: View,
        most_connections: int,
        backlog_bytes: Callable[[], int],
    ) -> None:
        socket = sockets.router(context, send_queue=_QUEUED_REPLIES, receive_queue=_QUEUED_REQUESTS)
        self.identities = ClientAuthenticator(loop, socket, key, view) if key else None
        self._port = ListeningPort(
            loop, socket, listener_fd, receive, _MOST_UNREAD_BYTES, most_connections, backlog_bytes
        )
        self._unsent: Counter[bytes] = Counter()
        """By client, the bytes of the large replies that ZeroMQ still holds."""

        self._all_unsent_bytes = 0
        self.refusals: Counter[str] = Counter()
        loop.every(_RELEASE_SECONDS, release_sent)

    @property
    def are_too_many(self) -> bool:
        return self._port.is_crowded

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
        share = _UNSENT_BYTES if self._all_unsent_bytes < _ALL_UNSENT_BYTES else 1
        if self._unsent[client] >= share:
            busy = Busy("The client has not read its earlier replies.")
        elif self._all_unsent_bytes >= _MOST_UNSENT_BYTES:
            busy = Busy("The node's clients have not read their earlier replies.")
        else:
            copy = memoryview(body.tobytes())
            self._count_unsent(client, len(body))
            weakref.finalize(copy, self._count_unsent, client, -len(body))
            self._port.send(client, header, copy)
            return
        self.refuse(client, wire.decode_header(header), busy)

    def refuse(self, connection: bytes, request: Header, error: Error) -> None:
        self.refusals[type(error).__name__] += 1
        self._port.send(connection, *request.refusal(error))

    def _count_unsent(self, client: bytes, size: int) -> None:
        self._all_unsent_bytes += size
        self._unsent[client] += size
        if not self._unsent[client]:
            del self._unsent[client]
