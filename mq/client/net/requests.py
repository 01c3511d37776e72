"""A client's requests without I/O: which nodes it is connected to, and which replies it awaits.

`Requests.send` turns a request into an effect, which `connections.py` or the simulator carries out.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mq.protocol import wire
from mq.protocol.errors import Busy, Error, InvalidRequest, Unavailable
from mq.protocol.wire import Buffer, Header, Kind
from mq.transport.address import Address
from mq.transport.rpc import PendingRequest, RequestTracker

OVERDUE_SECONDS = 0.25
"""A reply this much later than expected may mean a dead node, so metadata is requested."""

_RECHECK_SECONDS = 0.15
_WITH_RECORDS = (Kind.PRODUCE, Kind.FETCH)

_REFUSAL_GRACE_SECONDS = 0.2
"""After one node has refused the client's handshake, the others get this long to admit it."""

_REFUSAL_EXPIRY_SECONDS = 0.7
"""Then the node is tried again, since the key may have been allowed meanwhile."""

ReplyOrError = memoryview | Error
"""A reply's body, or why there is none. `maybe_written` says that the node may have acted."""


class Connect(NamedTuple):
    """Keep a connection to the address from now on, and report when it comes and goes."""

    address: Address


class Flow(NamedTuple):
    """The records that go to one shard, or those that come from it."""

    address: Address
    route: int
    kind: Kind


class SendRequest(NamedTuple):
    """Send one message, or report it as `unsent`."""

    address: Address
    request_id: int
    frames: list[Buffer]
    flow: Flow | None


Effect = Connect | SendRequest


@dataclass(slots=True)
class _NodeRequest(PendingRequest[Address, memoryview]):
    flow: Flow | None
    overdue_at: float
    timeout: float


class Requests:
    """Each request gets exactly one reply or error, and never from within `send`.

    The session's duties, in order:

    1. Set `now` before any call.
    2. Report the sockets' events: keep `connected` and `refusals` current, and call `received`,
       `unsent` and `disconnected`.
    3. Call `check` at `check_at`.
    4. Take the `effects`, and have them carried out in order.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.effects: list[Effect] = []
        self.opened: set[Address] = set()
        """The addresses for which a `Connect` has been issued."""

        self.connected: set[Address] = set()
        self.refusals = HandshakeRefusals()
        self.check_at = math.inf
        self.moved_bytes: Counter[Flow] = Counter()
        """What each flow has sent and received. `shm.py` reads and resets this."""

        self._tracker: RequestTracker[_NodeRequest] = RequestTracker()
        self._last_reply: dict[Address, tuple[int, float]] = {}
        """The id and the time of each node's latest reply."""

    def ready(self, address: Address) -> bool:
        """Whether requests can go to the address. The first call for each starts connecting.

        A client that is locked out may send anywhere, and each request fails with the reason.
        """
        if address not in self.opened or (
            address in self.refusals and self.refusals.take_expired(address, self.now)
        ):
            self.opened.add(address)
            self.effects.append(Connect(address))
        return address in self.connected or self.lockout() is not None

    def lockout(self) -> Error | None:
        """Why nodes refuse this client, if none admits it. One alone may just be behind."""
        return None if self.connected else self.refusals.in_force(self.now)

    def send(
        self,
        address: Address,
        kind: Kind,
        route: int,
        body: Sequence[Buffer],
        on_reply: Callable[[ReplyOrError], None],
        *,
        timeout: float,
        expected: float = 0.0,
    ) -> int:
        """Send a request that should take `expected` seconds, and is lost after `timeout`."""
        overdue_at = self.now + expected + OVERDUE_SECONDS
        flow = Flow(address, route, kind) if kind in _WITH_RECORDS else None
        request_id = self._tracker.add(
            _NodeRequest(address, on_reply, self.now + timeout, flow, overdue_at, timeout)
        )
        self.check_at = min(self.check_at, overdue_at)
        header = Header(kind, request_id, route, sum(map(len, body)))
        self.effects.append(SendRequest(address, request_id, [header.encode(), *body], flow))
        if flow:
            self.moved_bytes[flow] += header.body_bytes
        return request_id

    def is_pending(self, request_id: int) -> bool:
        return request_id in self._tracker.pending

    def fail(self, request_id: int, error: Error) -> None:
        self._tracker.complete(request_id, error)

    def abandon(self, request_id: int) -> None:
        """Stop waiting: the request counts as unanswered, and a late reply is dropped."""
        if request := self._tracker.pending.pop(request_id, None):
            request.on_reply(no_reply_error(request.peer))

    def received(self, address: Address, frames: Sequence[Buffer]) -> None:
        try:
            header = wire.decode_header(frames[0])
            body = memoryview(frames[1] if len(frames) == 2 else b"".join(frames[1:]))
            if len(body) != header.body_bytes:
                raise InvalidRequest(f"A reply from {address} differs from the size it states.")
            reply = wire.decode_error(body) if header.kind is Kind.ERROR else body
            if header.request_id == wire.UNREADABLE.request_id and isinstance(reply, Error):
                raise reply
        except Error as error:  # It could be the reply to any of the node's requests.
            self._tracker.fail_peer(address, type(error)(str(error), maybe_written=True))
            return
        if request := self._tracker.pending.pop(header.request_id, None):
            self._last_reply[address] = header.request_id, self.now
            if request.flow:
                self.moved_bytes[request.flow] += len(body)
            request.on_reply(reply)

    def unsent(self, request_id: int) -> None:
        if request := self._tracker.pending.pop(request_id, None):
            busy = Busy(f"The node at {request.peer} takes no requests just now.")
            request.on_reply(self.lockout() or busy)

    def disconnected(self, address: Address) -> None:
        self.connected.discard(address)
        self._tracker.fail_peer(address, no_reply_error(address))

    def check(self) -> bool:
        """Give up on lost requests, and say whether any is overdue. Due at `check_at`."""
        self.check_at = math.inf
        any_overdue = False
        for request_id, request in self._tracker.pending.items():
            if request.overdue_at > self.now:
                self.check_at = min(self.check_at, request.overdue_at)
                continue
            any_overdue = True
            replied_id, replied_at = self._last_reply.get(request.peer, (0, -math.inf))
            if replied_id < request_id:
                # On a slow link it is still queued behind the ones that are being answered.
                request.deadline = max(request.deadline, replied_at + request.timeout)
        if any_overdue:
            self._tracker.expire(self.now, lambda request: no_reply_error(request.peer))
            self.check_at = self.now + _RECHECK_SECONDS
        return any_overdue


class HandshakeRefusals(dict[Address, tuple[Error, float]]):
    """The nodes that have turned the client's handshake down, each with why and when."""

    def add(self, address: Address, error: Error, now: float) -> None:
        self.setdefault(address, (error, now))

    def forget(self, address: Address) -> None:
        self.pop(address, None)

    def in_force(self, now: float) -> Error | None:
        for error, refused_at in self.values():
            if _REFUSAL_GRACE_SECONDS <= now - refused_at < _REFUSAL_EXPIRY_SECONDS:
                return type(error)(str(error))
        return None

    def expired(self, now: float) -> list[Address]:
        return [each for each, (_, at) in self.items() if now - at >= _REFUSAL_EXPIRY_SECONDS]

    def take_expired(self, address: Address, now: float) -> bool:
        """Whether to try a node that has refused again now."""
        if is_expired := address in self.expired(now):
            del self[address]
        return is_expired


def no_reply_error(address: Address) -> Unavailable:
    return Unavailable(
        f"The node at {address} does not answer. Check it with `mq cluster health`.",
        maybe_written=True,
    )


class Backoff:
    """Pauses that double from 10 ms to 100 ms: short, so that a failover is followed closely."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def next(self) -> float:
        self._seconds = min(max(2 * self._seconds, 0.01), 0.1)
        return self._seconds

    def reset(self) -> None:
        self._seconds = 0.0
