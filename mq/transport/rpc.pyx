"""Matches replies to requests, for everything that sends native requests.

The SDK (`client/net/requests.pyx`), the Kafka listener (`kafka/coordinator_client.py`, for one)
and the coordinator (`coordinator/leader_requests.py`) each hold a tracker.
It does no I/O and reads no clock, so the simulator runs it as it is.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport UINT32_MAX

from dataclasses import dataclass
from types import GenericAlias

MAX_REQUEST_ID = UINT32_MAX


@dataclass(slots=True)
class PendingRequest:
    """What a tracker needs to know of a request. Anything with these fields will do."""

    peer: object
    on_reply: object
    deadline: float

    __class_getitem__ = classmethod(GenericAlias)


@cython.final
cdef class RequestTracker:
    """Calls each request's `on_reply` at most once, with the reply's body or with an error.

    The caller's duties, in order:

    1. `add` a request, and send it under the id that this returns.
    2. When a reply arrives, `complete` its id. A late or repeated reply is dropped.
    3. When a peer is lost, call `fail_peer`.
    4. At `next_deadline`, call `expire`.

    A request has left `pending` before its `on_reply` runs, and that may add and complete others.
    """

    def __init__(self, uint32_t last_id=0):
        self.pending, self.last_id = {}, last_id

    @classmethod
    def __class_getitem__(cls, request_type):
        return GenericAlias(cls, request_type)

    @property
    def next_deadline(self):
        return min([request.deadline for request in self.pending.values()], default=INFINITY)

    cpdef add(self, request):
        self.last_id = self.last_id % UINT32_MAX + 1
        cdef object request_id = self.last_id
        if request is not None:
            self.pending[request_id] = request
        return request_id

    cpdef complete(self, request_id, reply):
        if (request := self.pending.pop(request_id, None)) is not None:
            request.on_reply(reply)

    def fail_peer(self, peer, error):
        self.fail_each(lambda request: error if request.peer == peer else None)

    def expire(self, now, error_for):
        self.fail_each(lambda request: error_for(request) if request.deadline <= now else None)

    def fail_each(self, error_for):
        for request_id, request in list(self.pending.items()):
            if error := error_for(request):
                self.complete(request_id, error)
