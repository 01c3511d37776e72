from collections import deque
from collections.abc import Callable, Generator, Sequence
from random import Random
from typing import Final, Generic, Literal, Protocol, TypeAlias, TypeVar, final

from mq.client.net.metadata import MetadataCache
from mq.client.net.requests import Connect, Requests, SendRequest
from mq.protocol.errors import Error
from mq.protocol.wire import Buffer
from mq.transport.address import Address
from mq.transport.keys import Key

_T = TypeVar("_T")

Transport: TypeAlias = Literal["auto", "tcp", "shm"]

Operation: TypeAlias = Generator[float, None, _T]
"""A call that takes time. It is resumed after every event, and by the time that it yields."""

class Completion:
    done: bool

@final
class Task(Completion, Generic[_T]):
    """An operation that a session is running."""

    cancelled: bool
    """Set this, from any thread, to have the operation dropped at its next step."""
    def result(self) -> _T: ...

class _Part(Protocol):
    """A state machine that lives as long as its session."""

    def advance(self) -> float:
        """Act on what has happened, and say by when to be called again."""
    def abort(self, error: Error) -> None:
        """The session is over."""

@final
class Session:
    servers: Final[frozenset[Address]]
    timeout: Final[float]
    random: Random
    key: Key | None
    transport: Transport
    transports: frozenset[str]
    """Those in use for records, where `transport` is what the user asked for."""
    requests: Final[Requests]
    metadata: Final[MetadataCache]
    parts: Final[list[_Part]]
    callbacks: Final[deque[Callable[[], object]]]
    """The user's code, for the driver to run in order and outside any lock."""
    def __init__(self, servers: Sequence[Address], timeout: float, random: Random) -> None: ...
    @property
    def now(self) -> float: ...
    @property
    def deadline(self) -> float: ...
    def spawn(
        self, operation: Operation[_T], on_done: Callable[[], object] | None = None
    ) -> Task[_T]:
        """Run an operation from the next `advance` on. Any thread may call this."""
    def log(self, level: int, message: str, *values: object) -> None:
        """Log from within the session. A handler is the user's code, so it is a callback too."""
    def again(self) -> None:
        """Have `advance` called again at once: something that others may wait for has changed."""
    def connected(self, address: Address, now: float) -> None: ...
    def disconnected(self, address: Address, now: float) -> None: ...
    def refused(self, address: Address, error: Error, now: float) -> None:
        """The node turned the handshake down. A later `Connect` tries again."""
    def received(self, address: Address, frames: Sequence[Buffer], now: float) -> None: ...
    def unsent(self, request_id: int, now: float) -> None: ...
    def advance(self, now: float) -> list[Connect | SendRequest]: ...
    def abort(self, error: Error) -> None:
        """Fail whatever is unfinished. The session is of no use afterwards."""
