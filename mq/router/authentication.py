"""Who sent a request to a secured cluster: the key that its handshake proved, if still allowed."""

from mq.auth.principals import client_id
from mq.protocol.errors import InvalidRequest, Unauthorized
from mq.protocol.principals import CLUSTER
from mq.protocol.view import View
from mq.router.evictions import Evictions
from mq.transport.curve import CONNECTION_ID_BYTES, CurveAuthenticator
from mq.transport.keys import Key
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog
from mq.transport.sockets import Socket


class ClientAuthenticator:
    def __init__(self, loop: Loop, unbound: Socket, key: Key, view: View) -> None:
        self._cluster_key = key.public
        self._view = view
        self._refusals = RefusalLog()
        self._doorkeeper = CurveAuthenticator(loop, unbound, key, "client", self._admits)
        self._evictions = Evictions(loop, self._admits)

    def open(self) -> None:
        """Call once the view holds the cluster's keys."""
        self._doorkeeper.open()

    def client_of(self, connection: bytes, key: str, fd: int) -> bytes:
        """`key` is what the connection's handshake proved. It may have been revoked since."""
        self._evictions.note(fd, key)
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
