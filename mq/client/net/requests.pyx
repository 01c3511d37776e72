"""A client's requests without I/O: which nodes it is connected to, and which replies it awaits.

`Requests.send` turns a request into an effect, which `connections.pyx` or the simulator carries
out. requests.pyi documents each call.
"""

cimport cython
from libc.math cimport INFINITY

from mq.protocol.wire cimport KIND_ERROR, KIND_FETCH, KIND_PRODUCE, Header, new_header

from collections import namedtuple

from mq.client.net.refusals import HandshakeRefusals
from mq.protocol.errors import Busy, Error, InvalidRequest, Unavailable
from mq.protocol.wire import UNREADABLE, decode_error, decode_header

OVERDUE_SECONDS = 0.25
cdef double RECHECK_SECONDS = 0.15

ReplyOrError = memoryview | Error


class Connect(namedtuple("Connect", "address")):
    """Keep a connection to the address from now on, and report when it comes and goes."""


@cython.final
cdef class Flow:
    """The records that go to one shard, or those that come from it."""


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class SendRequest:
    """Send one message, or report it as `unsent`."""


@cython.final
@cython.freelist(8)
cdef class _NodeRequest:
    """The tracker's `PendingRequest`."""

    cdef readonly object peer, on_reply
    cdef readonly double deadline
    cdef object id
    cdef Flow flow
    cdef double overdue_at, timeout, answered_at


@cython.final
cdef class Requests:
    """Each request gets exactly one reply or error, and never from within `send`.

    The session's duties, in order:

    1. Set `now` before any call.
    2. Report the sockets' events: keep `connected` and `refusals` current, and call `received`,
       `unsent` and `disconnected`.
    3. Call `check` at `check_at`.
    4. Take the `effects`, and have them carried out in order.
    """

    def __init__(self):
        self.check_at = INFINITY
        self.effects, self.opened, self.connected = [], set(), set()
        self.refusals = HandshakeRefusals()
        self.tracker = RequestTracker()
        self.flows, self.last_answered = {}, {}

    cpdef bint ready(self, address) except -1:
        if address not in self.opened or (
            self.refusals and self.refusals.take_expired(address, self.now)
        ):
            self.opened.add(address)
            self.effects.append(Connect(address))
        return address in self.connected or self.lockout() is not None

    def lockout(self):
        return None if self.connected else self.refusals.in_force(self.now)

    cpdef send(self, address, kind, route, body, on_reply, double timeout, double expected=0.0):
        cdef int code = kind
        cdef Py_ssize_t body_bytes = 0
        cdef _NodeRequest request = _NodeRequest.__new__(_NodeRequest)
        cdef SendRequest effect = SendRequest.__new__(SendRequest)
        for frame in body:
            body_bytes += len(frame)
        if code == KIND_PRODUCE or code == KIND_FETCH:
            request.flow = self._flow(address, route, kind)
            request.flow.moved_bytes += body_bytes
        request.peer, request.on_reply = address, on_reply
        request.timeout, request.deadline = timeout, self.now + timeout
        request.overdue_at = self.now + expected + <double>OVERDUE_SECONDS
        request.id = self.tracker.add(request)
        self.check_at = min(self.check_at, request.overdue_at)
        effect.address, effect.request_id, effect.flow = address, request.id, request.flow
        effect.frames = [new_header(code, request.id, route, body_bytes).encode(), *body]
        self.effects.append(effect)
        return request.id

    cdef Flow _flow(self, address, route, kind):
        key = address, route, kind
        cdef Flow flow = self.flows.get(key)
        if flow is None:
            flow = self.flows[key] = Flow.__new__(Flow)
            flow.address, flow.route, flow.kind = key
        return flow

    def is_pending(self, request_id):
        return request_id in self.tracker.pending

    def fail(self, request_id, error):
        self.tracker.complete(request_id, error)

    def abandon(self, request_id):
        if request := self.tracker.pending.pop(request_id, None):
            request.on_reply(no_reply_error(request.peer))

    cpdef received(self, address, frames):
        cdef Header header
        cdef _NodeRequest request
        try:
            header = decode_header(frames[0])
            body = memoryview(frames[1] if len(frames) == 2 else b"".join(frames[1:]))
            if len(body) != header.body_bytes:
                raise InvalidRequest(f"A reply from {address} differs from the size it states.")
            reply = body
            if header.code == KIND_ERROR:
                reply = decode_error(body)
                if header.request_id == UNREADABLE.request_id:
                    raise reply
        except Error as error:  # It could be the reply to any of the node's requests.
            self.tracker.fail_peer(address, type(error)(str(error), maybe_written=True))
            return
        request = self.tracker.pending.pop(header.request_id, None)
        if request is not None:
            on_reply, request.on_reply = request.on_reply, None
            request.answered_at, self.last_answered[address] = self.now, request
            if request.flow is not None:
                request.flow.moved_bytes += header.body_bytes
            on_reply(reply)

    def unsent(self, request_id):
        if request := self.tracker.pending.pop(request_id, None):
            busy = Busy(f"The node at {request.peer} takes no requests just now.")
            request.on_reply(self.lockout() or busy)

    def disconnected(self, address):
        self.connected.discard(address)
        self.tracker.fail_peer(address, no_reply_error(address))

    cdef bint check(self) except -1:
        """Give up on lost requests, and say whether any is overdue. Due at `check_at`."""
        cdef _NodeRequest request, answered
        cdef bint any_overdue = False
        self.check_at = INFINITY
        for request in self.tracker.pending.values():
            if request.overdue_at > self.now:
                self.check_at = min(self.check_at, request.overdue_at)
                continue
            any_overdue = True
            answered = self.last_answered.get(request.peer)
            if answered is not None and answered.id < request.id:
                # On a slow link it is still queued behind the ones that are being answered.
                request.deadline = max(request.deadline, answered.answered_at + request.timeout)
        if any_overdue:
            self.tracker.expire(self.now, _lost)
            self.check_at = self.now + RECHECK_SECONDS
        return any_overdue


def _lost(_NodeRequest request):
    return no_reply_error(request.peer)


def no_reply_error(address):
    return Unavailable(
        f"The node at {address} does not answer. Check it with `mq cluster health`.",
        maybe_written=True,
    )


@cython.final
cdef class Backoff:
    """Pauses that double from 10 ms to 100 ms: short, so that a failover is followed closely."""

    cpdef double next(self) noexcept:
        self.seconds = min(max(2 * self.seconds, 0.01), 0.1)
        return self.seconds

    cpdef void reset(self) noexcept:
        self.seconds = 0.0
