"""One request, from its arrival to its reply."""

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mq.kafka.pacing import Pacer
from mq.protocol.wire import Buffer

if TYPE_CHECKING:
    from mq.kafka.connections.connection import Connection

_HEADER = struct.Struct(">ii")
_FLEXIBLE_HEADER = struct.Struct(">iix")


class FileRange(NamedTuple):
    """Bytes of a reply that go from a file to the socket."""

    fd: int
    offset: int
    size: int


Part = Buffer | FileRange
Done = Callable[[], object]


class ApiCall:
    __slots__ = (
        "_client_id",
        "_correlation_id",
        "_header",
        "_pacer",
        "body",
        "connection",
        "done",
        "parts",
        "version",
    )

    def __init__(
        self,
        connection: "Connection",
        version: int,
        correlation_id: int,
        client_id: bytes,
        body: memoryview,
        *,
        flexible_reply: bool,
    ) -> None:
        self.connection = connection
        self.version = version
        self.body = body
        """Valid while `Api.serve` runs, while the connection is held, and until the reply if the
        API is not pipelined."""

        self.parts: tuple[Part, ...] | None = None
        """What to send, once the call is answered."""

        self.done: Done | None = None
        self._correlation_id = correlation_id
        self._client_id = client_id
        self._pacer: Pacer | None = None
        self._header = _FLEXIBLE_HEADER if flexible_reply else _HEADER

    @property
    def client_id(self) -> str:
        """What the client calls itself. It proves nothing."""
        return self._client_id.decode(errors="replace")

    @property
    def pacer(self) -> Pacer:
        self._pacer = self._pacer or Pacer(self.connection)
        return self._pacer

    def reply(self, *parts: Part, done: Done | None = None) -> None:
        """The parts must not change until `done` is called, which happens exactly once: when they
        are sent, or the connection is closed."""
        size = self._header.size - 4
        for part in parts:
            size += part.size if isinstance(part, FileRange) else len(part)
        self._complete((self._header.pack(size, self._correlation_id), *parts), done)

    def no_reply(self) -> None:
        self._complete((), None)

    def _complete(self, parts: tuple[Part, ...], done: Done | None) -> None:
        assert self.parts is None, "a call is answered once"
        self.parts, self.done = parts, done
        self.connection.replied(self)
