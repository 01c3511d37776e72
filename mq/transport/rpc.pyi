from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar, final

from mq.protocol.errors import Error

MAX_REQUEST_ID: Final[int]
"""Ids fit a header, and wrap around from this to 1. No request has the id 0."""

_Peer = TypeVar("_Peer")
_Body = TypeVar("_Body")

@dataclass(slots=True)
class PendingRequest(Generic[_Peer, _Body]):
    peer: _Peer
    """The requests of one peer fail together, as when its connection is lost."""

    on_reply: Callable[[_Body | Error], object]
    deadline: float

_Request = TypeVar("_Request", bound=PendingRequest[Any, Any])

@final
class RequestTracker(Generic[_Request]):
    def __init__(self, last_id: int = 0) -> None: ...
    @property
    def pending(self) -> dict[int, _Request]:
        """By id, the oldest first. Whoever pops a request from here must call its `on_reply`."""
    @property
    def next_deadline(self) -> float: ...
    def add(self, request: _Request | None) -> int:
        """`None` takes an id for a message that gets no reply."""
    def complete(self, request_id: int, reply: object) -> None: ...
    def fail_peer(self, peer: object, error: Error) -> None: ...
    def expire(self, now: float, error_for: Callable[[_Request], Error]) -> None: ...
    def fail_each(self, error_for: Callable[[_Request], Error | None]) -> None:
        """Fail the requests for which there is an error. Those added meanwhile are left alone."""
