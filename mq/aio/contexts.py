"""The ZeroMQ contexts of a process's asyncio clients: one for all the clients of a cluster.

With threads of their own, 200 waiting producers sent 22% to 34% less. Other clusters get
other contexts, because ZeroMQ's threads block while they resolve a name. For the same reason a
context is used again, never ended.
"""

import threading
from collections import Counter

import zmq

from mq.transport.address import Address
from mq.transport.sockets import Context

Servers = frozenset[Address]

_IO_THREADS = 2
"""So that a producer and a consumer at full speed have one each."""

_MAX_SOCKETS = 65_000


class Contexts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use: dict[Servers, Context] = {}
        self._users: Counter[Servers] = Counter()
        self._idle: list[Context] = []

    def take(self, servers: Servers) -> Context:
        with self._lock:
            if servers not in self._in_use:
                self._in_use[servers] = self._idle.pop() if self._idle else _new_context()
            self._users[servers] += 1
            return self._in_use[servers]

    def give_back(self, servers: Servers) -> None:
        with self._lock:
            self._users[servers] -= 1
            if not self._users[servers]:
                del self._users[servers]
                self._idle.append(self._in_use.pop(servers))


def _new_context() -> Context:
    context = Context(_IO_THREADS)
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context
