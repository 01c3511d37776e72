"""What every call of `Admin` is made of. It is a generator in two parts:

    request = DrainNode(whole("node", node, 0))    the checks, on the caller's thread
    yield CHECKED
    return (yield from ask(session, request))      the steps, as an operation of the session

The checks read the user's arguments, so they may run the user's code or raise any exception.
Neither is allowed within the session. The steps alone may use the session's state.
"""

import math
from typing import TypeVar

from mq.client.net import calls
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Request

T = TypeVar("T")

CHECKED = -math.inf
"""An operation yields the time by which to resume it, and this one means "at once"."""


def run_checks(call: Operation[T]) -> Operation[T]:
    """Run a call's checks on this thread, and return its steps."""
    first = next(call)
    assert first == CHECKED
    return call


def ask(session: Session, request: Request[T]) -> Operation[T]:
    """Send a request to the active coordinator, and retry for the client's whole `timeout`."""
    return (yield from calls.ask_coordinator(session, request, session.now + session.timeout))
