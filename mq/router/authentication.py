"""Who sent a request to a secured cluster: the key that its handshake proved, if still allowed.

The connections of revoked keys are served nothing, but could still take memory, so they are closed.
ZeroMQ cannot disconnect one peer of a ROUTER. But each message names its connection's descriptor,
and once that is shut down ZeroMQ closes it as if the peer had left.
"""

import socket
from contextlib import suppress

from mq.auth.principals import client_id
from mq.protocol.errors import InvalidRequest, Unauthorized
from mq.protocol.principals import CLUSTER
from mq.protocol.view import View
from mq.transport.curve import CONNECTION_ID_BYTES, CurveAuthenticator
from mq.transport.keys import Key
from mq.transport.listening import unowned_socket
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog
from mq.transport.sockets import Socket

_SWEEP_SECONDS = 3.0
"""A connection outlives its key by one sweep to two, in which it hears why it is refused, and an
administrator who has revoked their own key gets the reply."""


class ClientAuthenticator:
    def __init__(self, loop: Loop, unbound: Socket, key: Key, view: View) -> None:
        self._cluster_key = key.public
        self._view = view
        self._refusals = RefusalLog()
        self._curve = CurveAuthenticator(loop, unbound, key, "client", self._admits)
        self._keys: dict[int, str] = {}
        """By descriptor, the key of the last request. The limit on open files bounds it."""

        self._revoked: set[str] = set()
        loop.every(_SWEEP_SECONDS, self._close_revoked)

    def open(self) -> None:
        """Call once the view holds the cluster's keys."""
        self._curve.open()

    def client_of(self, connection: bytes, key: str, fd: int) -> bytes:
        """`key` is what the connection's handshake proved. It may have been revoked since."""
        self._keys[fd] = key
        if not self._admits(key):
            reason = f"The key {key} has been revoked. Ask an administrator to allow another."
            self._refusals.add(reason)
            raise Unauthorized(reason)
        if len(connection) != CONNECTION_ID_BYTES:
            raise InvalidRequest(
                f"Give each connection to a secured cluster a random routing id of "
                f"{CONNECTION_ID_BYTES} bytes, so that nobody else can claim its replies."
            )
        return client_id(connection, CLUSTER if key == self._cluster_key else key)

    def _admits(self, key: str) -> bool:
        return key == self._cluster_key or key in self._view.key_names

    def _close_revoked(self) -> None:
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
