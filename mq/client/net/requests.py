"""Which connections are up, and which requests await their replies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mq.client.net.refusals import Refusals
from mq.protocol import wire
from mq.protocol.errors import Busy, Error, InvalidRequest, Unavailable
from mq.protocol.wire import Buffer, Header, Kind
from mq.transport.address import Address

OVERDUE_SECONDS = 0.25
"""A reply this much later than expected may mean a dead node, so the others are asked."""

_RECHECK_SECONDS = 0.15
_LAST_REQUEST_ID = (1 << 32) - 1
_WITH_RECORDS = (Kind.PRODUCE, Kind.FETCH)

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
class _Pending:
    address: Address
    flow: Flow | None
    on_answer: Callable[[ReplyOrError], None]
    overdue_at: float
    lost_at: float
    timeout: float


class Requests:
    """Each request gets exactly one answer, and never from within `send`."""

    def __init__(self) -> None:
        self.now = 0.0
        self.effects: list[Effect] = []
        self.opened: set[Address] = set()
        self.connected: set[Address] = set()
        self.refusals = Refusals()
        self.check_at = math.inf
        self.moved_bytes: Counter[Flow] = Counter()
        self._pending: dict[int, _Pending] = {}
        self._last_id = 0
        self._last_reply: dict[Address, tuple[int, float]] = {}

    def ready(self, address: Address) -> bool:
        """Whether requests can go to the address. The first call for each starts connecting.

        A client that is locked out may send anywhere, and each request fails with the reason.
        """
        if address not in self.opened or self.refusals.take_lapsed(address, self.now):
            self.opened.add(address)
            self.effects.append(Connect(address))
        return address in self.connected or self.lockout() is not None

    def lockout(self) -> Error | None:
        """Why nodes refuse this client, if none admits it. One alone may just be behind."""
        return None if self.connected else self.refusals.standing(self.now)

    def send(
        self,
        address: Address,
        kind: Kind,
        route: int,
        body: Sequence[Buffer],
        on_answer: Callable[[ReplyOrError], None],
        *,
        timeout: float,
        expected: float = 0.0,
    ) -> int:
        """Send a request that should take `expected` seconds, and is lost after `timeout`."""
        request_id = self._last_id = self._last_id % _LAST_REQUEST_ID + 1
        overdue_at = self.now + expected + OVERDUE_SECONDS
        flow = Flow(address, route, kind) if kind in _WITH_RECORDS else None
        self._pending[request_id] = _Pending(
            address, flow, on_answer, overdue_at, self.now + timeout, timeout
        )
        self.check_at = min(self.check_at, overdue_at)
        header = Header(kind, request_id, route, sum(map(len, body)))
        self.effects.append(SendRequest(address, request_id, [header.encode(), *body], flow))
        if flow:
            self.moved_bytes[flow] += header.body_bytes
        return request_id

    def awaits(self, request_id: int) -> bool:
        return request_id in self._pending

    def fail(self, request_id: int, error: Error) -> None:
        if pending := self._pending.pop(request_id, None):
            pending.on_answer(error)

    def abandon(self, request_id: int) -> None:
        """Stop waiting: the request counts as unanswered, and a late reply is dropped."""
        if pending := self._pending.pop(request_id, None):
            pending.on_answer(no_reply_error(pending.address))

    def received(self, address: Address, frames: Sequence[Buffer]) -> None:
        try:
            header = wire.decode_header(frames[0])
            body = memoryview(frames[1] if len(frames) == 2 else b"".join(frames[1:]))
            if len(body) != header.body_bytes:
                raise InvalidRequest(f"A reply from {address} differs from the size it states.")
            answer = wire.decode_error(body) if header.kind is Kind.ERROR else body
            if header.request_id == wire.UNREADABLE.request_id and isinstance(answer, Error):
                raise answer
        except Error as error:
            self._fail_all(address, type(error)(str(error), maybe_written=True))
            return
        if pending := self._pending.pop(header.request_id, None):
            self._last_reply[address] = header.request_id, self.now
            if pending.flow:
                self.moved_bytes[pending.flow] += len(body)
            pending.on_answer(answer)

    def unsent(self, request_id: int) -> None:
        if pending := self._pending.pop(request_id, None):
            busy = Busy(f"The node at {pending.address} takes no requests just now.")
            pending.on_answer(self.lockout() or busy)

    def disconnected(self, address: Address) -> None:
        self.connected.discard(address)
        self._fail_all(address, no_reply_error(address))

    def check(self) -> bool:
        """Give up on lost requests, and say whether any is overdue. Due at `check_at`."""
        self.check_at = math.inf
        any_overdue = False
        for request_id, pending in list(self._pending.items()):
            if pending.overdue_at > self.now:
                self.check_at = min(self.check_at, pending.overdue_at)
                continue
            any_overdue = True
            answered_id, answered_at = self._last_reply.get(pending.address, (0, -math.inf))
            if answered_id < request_id:
                # On a slow link it is still queued behind the ones that are being answered.
                pending.lost_at = max(pending.lost_at, answered_at + pending.timeout)
            if pending.lost_at <= self.now:
                self.abandon(request_id)
        if any_overdue:
            self.check_at = self.now + _RECHECK_SECONDS
        return any_overdue

    def _fail_all(self, address: Address, error: Error) -> None:
        for request_id, pending in list(self._pending.items()):
            if pending.address == address and request_id in self._pending:
                del self._pending[request_id]
                pending.on_answer(error)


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
