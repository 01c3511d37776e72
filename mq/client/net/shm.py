"""When a session's produce and fetch requests go through rings, and when by TCP.

Requests to a shard are held from the moment that its ticket is asked for. That question queues
behind the requests already sent by TCP, so none of them can be overtaken through the rings. Rings
are given back only when no batch awaits a reply in them. A fetch can just be asked again.
"""

import logging
import math
from dataclasses import dataclass, field
from functools import partial

from mq.client.net import calls
from mq.client.net.attachment import ShmConnection
from mq.client.net.epoll import Epoll
from mq.client.net.metadata import Destination
from mq.client.net.requests import Flow, SendRequest, no_reply_error
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, InvalidConfig, Unavailable
from mq.protocol.shm import TICKET_SECONDS, GetShmTicket, NoShmTicket, ShmTicket, namespace_id
from mq.protocol.wire import HEADER_BYTES, Kind, decode_header
from mq.transport.address import Address

PERIOD_SECONDS = 10.0
BUSY_BYTES = 1 << 20
"""With "auto", a flow that moves this much within a period asks for rings."""

_QUIET_BYTES = BUSY_BYTES // 4
"""It gives them back after a period in which it has moved less than this."""

_MAX_AWAITED = 256
_MAX_BACKLOG_BYTES = 32 << 20
"""The windows keep far below both, unless the shard has stalled and requests are being given up."""


@dataclass(eq=False, slots=True)
class _Path:
    """The way that one flow takes."""

    flow: Flow
    transport: str | None = None
    """That of its latest request."""

    attachment: ShmConnection | None = None
    held: list[SendRequest] | None = None
    """A list while rings are being asked for."""

    awaited: set[int] = field(default_factory=set)
    period_ends_at: float = -math.inf
    ask_at: float = -math.inf


class ShmTransport:
    def __init__(self, session: Session, epoll: Epoll) -> None:
        """Sockets are added to `epoll`. When one is readable, call `hear`."""
        self._session = session
        self._epoll = epoll
        self._paths: dict[Flow, _Path] = {}
        self._by_fd: dict[int, ShmConnection] = {}

    def takes(self, request: SendRequest) -> bool:
        """Whether the request is seen to here. If not, it goes by TCP."""
        if (flow := request.flow) is None:
            return False
        if (path := self._paths.get(flow)) is None:
            path = self._paths[flow] = _Path(flow)
        if path.held is None and path.attachment is None and self._wants_rings(path):
            path.held = []
            self._session.spawn(self._use_rings(path))
        if path.held is not None:
            path.held.append(request)
            return True
        self._note(path, "shm" if path.attachment else "tcp")
        if path.attachment is None:
            return False
        if len(path.awaited) >= _MAX_AWAITED or path.attachment.backlog_bytes > _MAX_BACKLOG_BYTES:
            self._session.unsent(request.request_id, self._session.now)
            return True
        path.awaited.add(request.request_id)
        path.attachment.send(request.frames)
        if path.attachment.failure:
            self._session.again()
        return True

    def hear(self, fd: int, now: float) -> None:
        self._session.requests.now = now
        self._by_fd[fd].hear()
        self._session.again()

    def disconnected(self, address: Address) -> None:
        """The node that answers there next may think otherwise."""
        for path in self._paths.values():
            if path.flow.address == address:
                path.ask_at = -math.inf
                self._note(path, None)

    def close(self) -> None:
        while self._by_fd:
            self._by_fd.popitem()[1].close()

    def _wants_rings(self, path: _Path) -> bool:
        session = self._session
        if session.transport != "auto":
            return session.transport == "shm"
        if session.now >= path.period_ends_at:
            self._begin_period(path)
        return session.now >= path.ask_at and session.requests.moved_bytes[path.flow] >= BUSY_BYTES

    def _begin_period(self, path: _Path) -> None:
        path.period_ends_at = self._session.now + PERIOD_SECONDS
        self._session.requests.moved_bytes[path.flow] = 0

    def _note(self, path: _Path, transport: str | None) -> None:
        if path.transport != transport:
            path.transport = transport
            in_use = (other.transport for other in self._paths.values())
            self._session.transports = frozenset(filter(None, in_use))

    def _use_rings(self, path: _Path) -> Operation[None]:
        """The whole life of one attachment."""
        session, address = self._session, path.flow.address
        try:
            attachment = yield from self._attach(path)
        except Error as error:
            session.log(logging.DEBUG, "No shared memory with %s: %s", address, error)
            self._detach(path)
            self._release(path, error if session.transport == "shm" else None)
            return
        self._release(path, None)
        self._begin_period(path)
        while not attachment.failure and address in session.requests.connected:
            if session.transport == "shm":
                yield math.inf
            elif session.now < path.period_ends_at:
                yield path.period_ends_at
            elif session.requests.moved_bytes[path.flow] >= _QUIET_BYTES:
                self._begin_period(path)
            elif path.awaited and path.flow.kind is Kind.PRODUCE:
                yield math.inf
            else:
                break
        if attachment.failure:
            session.log(logging.DEBUG, "The rings to %s are lost: %s", address, attachment.failure)
            session.metadata.request_update()
        self._detach(path)
        self._begin_period(path)

    def _attach(self, path: _Path) -> Operation[ShmConnection]:
        session = self._session
        deadline = session.now + TICKET_SECONDS
        try:
            ticket = yield from self._get_ticket(path, deadline)
            attachment = path.attachment = ShmConnection(ticket, partial(self._receive, path))
        except (ConnectionError, BlockingIOError) as error:  # The shard has just died, or is busy.
            raise Unavailable(_no_rings(path, f"{error.strerror}.")) from None
        except OSError as error:
            raise InvalidConfig(_no_rings(path, f"{error}.")) from None
        self._by_fd[attachment.fileno()] = attachment
        self._epoll.register(attachment.fileno())
        while not attachment.is_open:
            if failure := attachment.failure:
                raise type(failure)(_no_rings(path, str(failure)))
            if session.now >= deadline:
                raise Unavailable(_no_rings(path, "The shard does not answer."))
            yield deadline
        path.ask_at = -math.inf
        return attachment

    def _get_ticket(self, path: _Path, deadline: float) -> Operation[ShmTicket]:
        session, (address, route, kind) = self._session, path.flow
        path.ask_at = session.now + PERIOD_SECONDS
        request = GetShmTicket(namespace_id(), "produce" if kind is Kind.PRODUCE else "fetch")
        shard = Destination(address, 0, route)
        try:
            ticket = yield from calls.ask(session, shard, request, deadline, lambda: True)
        except Error as error:
            raise type(error)(str(error)) from None  # The held requests were not written.
        if isinstance(ticket, NoShmTicket):
            if ticket.lasting:
                path.ask_at = math.inf
            raise InvalidConfig(_no_rings(path, ticket.reason))
        return ticket

    def _release(self, path: _Path, error: Error | None) -> None:
        """Fail the held requests, or have them sent again ahead of any newer ones."""
        requests = self._session.requests
        held, path.held = path.held or [], None
        if error is None:
            requests.effects[:0] = [each for each in held if requests.is_pending(each.request_id)]
        else:
            for request in held:
                requests.fail(request.request_id, error)
        self._session.again()

    def _receive(self, path: _Path, reply: memoryview) -> None:
        header, body = reply[:HEADER_BYTES], reply[HEADER_BYTES:]
        path.awaited.discard(decode_header(header).request_id)
        self._session.requests.received(path.flow.address, [header, body])

    def _detach(self, path: _Path) -> None:
        attachment, path.attachment = path.attachment, None
        if attachment is not None:
            self._epoll.unregister(attachment.fileno())
            del self._by_fd[attachment.fileno()]
            attachment.close()
        for request_id in sorted(path.awaited):
            self._session.requests.fail(request_id, no_reply_error(path.flow.address))
        path.awaited.clear()
        self._session.again()


def _no_rings(path: _Path, reason: str) -> str:
    return (
        f"Cannot use shared memory with the node at {path.flow.address}. {reason} "
        "Set `transport` or $MQ_TRANSPORT to 'auto', which falls back to TCP."
    )
