"""Closes the connections of revoked keys, which are served nothing but could still take memory.

ZeroMQ cannot disconnect one peer of a ROUTER. But each message names its connection's descriptor,
and once that is shut down ZeroMQ closes it as if the peer had left.
"""

import socket
from collections.abc import Callable
from contextlib import suppress

from mq.transport.listening import unowned_socket
from mq.transport.loop import Loop

_SWEEP_SECONDS = 3.0
"""A connection outlives its key by one sweep to two, in which it hears why it is refused, and an
administrator who has revoked their own key gets the reply."""


class Evictions:
    def __init__(self, loop: Loop, admits: Callable[[str], bool]) -> None:
        self._admits = admits
        self._keys: dict[int, str] = {}
        """By descriptor, the key of the last request. The limit on open files bounds it."""

        self._revoked: set[str] = set()
        loop.every(_SWEEP_SECONDS, self._sweep)

    def note(self, fd: int, key: str) -> None:
        self._keys[fd] = key

    def _sweep(self) -> None:
        revoked = {key for key in self._keys.values() if not self._admits(key)}
        overdue, self._revoked = revoked & self._revoked, revoked
        for fd in [fd for fd, key in self._keys.items() if key in overdue]:
            del self._keys[fd]
            _shut_down(fd)


def _shut_down(fd: int) -> None:
    """The peer may have left, and its number be another's. The router has no TCP connections but
    its clients', so at worst one that has sent nothing yet connects again."""
    with suppress(OSError), unowned_socket(fd) as peer:
        if peer.family != socket.AF_UNIX:
            peer.shutdown(socket.SHUT_RDWR)
