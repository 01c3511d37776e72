"""Matches replies to requests, for everything that sends native requests.

The SDK (`client/net/requests.py`), the Kafka listener (`kafka/shard_client.py` and
`coordinator_client.py`) and the coordinator (`coordinator/leader_requests.py`) each hold a tracker.
It does no I/O and reads no clock, so the simulator runs it as it is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mq.protocol.errors import Error

MAX_REQUEST_ID = (1 << 32) - 1
"""Ids fit a header, and wrap around from this to 1. No request has the id 0."""

Peer = TypeVar("Peer")
Body = TypeVar("Body")


@dataclass(slots=True)
class PendingRequest(Generic[Peer, Body]):
    peer: Peer
    """The requests of one peer fail together, as when its connection is lost."""

    on_reply: Callable[[Body | Error], object]
    deadline: float


Request = TypeVar("Request", bound=PendingRequest[Any, Any])


class RequestTracker(Generic[Request]):
    """Calls each request's `on_reply` at most once, with the reply's body or with an error.

    The caller's duties, in order:

    1. `add` a request, and send it under the id that this returns.
    2. When a reply arrives, `complete` its id. A late or repeated reply is dropped.
    3. When a peer is lost, call `fail_peer`.
    4. At `next_deadline`, call `expire`.

    A request has left `pending` before its `on_reply` runs, and that may add and complete others.
    """

    def __init__(self, last_id: int = 0) -> None:
        self.pending: dict[int, Request] = {}
        """By id, the oldest first. Whoever pops a request from here must call its `on_reply`."""

        self._last_id = last_id

    @property
    def next_deadline(self) -> float:
        return min((request.deadline for request in self.pending.values()), default=math.inf)

    def add(self, request: Request | None) -> int:
        """`None` takes an id for a message that gets no reply."""
        request_id = self._last_id = self._last_id % MAX_REQUEST_ID + 1
        if request is not None:
            self.pending[request_id] = request
        return request_id

    def complete(self, request_id: int, reply: object) -> None:
        if request := self.pending.pop(request_id, None):
            request.on_reply(reply)

    def fail_peer(self, peer: object, error: Error) -> None:
        self.fail_each(lambda request: error if request.peer == peer else None)

    def expire(self, now: float, error_for: Callable[[Request], Error]) -> None:
        self.fail_each(lambda request: error_for(request) if request.deadline <= now else None)

    def fail_each(self, error_for: Callable[[Request], Error | None]) -> None:
        """Fail the requests for which there is an error. Those added meanwhile are left alone."""
        for request_id, request in list(self.pending.items()):
            if error := error_for(request):
                self.complete(request_id, error)
