"""What the coordinator's core asks of the process, or the simulator, that runs it."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Struct

from mq.coordinator.store.contract import StoreUnavailable, Values
from mq.process.supervision import ActiveCoordinator, Fatal
from mq.protocol.errors import Error
from mq.protocol.membership import Notice
from mq.protocol.wire import Header

T = TypeVar("T")
Result = Struct | tuple[Struct | None, ...] | Error
StoreResult = dict[str, bytes] | bool | StoreUnavailable


@dataclass(frozen=True)
class StoreRead:
    """Call the store, and pass on its result or its error. One call is open at a time."""

    prefix: str


@dataclass(frozen=True)
class StoreSwap:
    """As for `StoreRead`."""

    expected: Values
    writes: Values


@dataclass(frozen=True)
class Notify:
    """Send to each of these peers, or drop."""

    peers: tuple[bytes, ...]
    notice: Notice


@dataclass(frozen=True)
class Reply:
    caller: Any
    """As it was given with the request."""

    result: Result


@dataclass(frozen=True)
class RouterRequest:
    """Send to the router at this address, as a client would, and pass on its reply, if any."""

    address: str
    header: Header
    body: bytes


@dataclass(frozen=True)
class LogLine:
    level: int
    text: str


Effect = (
    StoreRead | StoreSwap | Notify | Reply | RouterRequest | LogLine | ActiveCoordinator | Fatal
)
"""The last two go to the supervisor."""


@dataclass(frozen=True)
class Wait:
    """Resume at this time, or at any event before it."""

    until: float


Script = Generator[StoreRead | StoreSwap | Wait, Any, T]
"""A conversation with the store. It yields a call, and is sent the result or thrown the error."""


@dataclass
class Turn:
    """The event being handled: its time, and the effects that it has had so far."""

    now: float
    effects: list[Effect] = field(default_factory=list)

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def sleep_until(self, until: float) -> Script[None]:
        while self.now < until:
            yield Wait(until)
