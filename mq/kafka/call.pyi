from collections.abc import Callable
from typing import NamedTuple, final

from mq.kafka.connections.connection import Connection
from mq.kafka.pacing import Pacer
from mq.protocol.wire import Buffer

class FileRange(NamedTuple):
    """Bytes of a reply that go from a file to the socket."""

    fd: int
    offset: int
    size: int

@final
class ApiCall:
    """Its connection makes it."""

    @property
    def connection(self) -> Connection: ...
    @property
    def version(self) -> int: ...
    @property
    def body(self) -> memoryview:
        """Valid while `Api.serve` runs, while the connection is held, and until the reply if the
        API is not pipelined."""
    @property
    def client_id(self) -> str:
        """What the client calls itself, which proves nothing. Valid as long as the body."""
    @property
    def pacer(self) -> Pacer: ...
    def reply(self, *parts: Buffer | FileRange, done: Callable[[], object] | None = None) -> None:
        """The parts must not change until `done` is called, which happens exactly once: when they
        are sent, or the connection is closed."""
    def no_reply(self) -> None: ...
