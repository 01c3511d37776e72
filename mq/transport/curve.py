"""CURVE on a socket, and the handler (ZAP, ZeroMQ RFC 27) that says which keys may connect."""

import os
from collections import deque
from collections.abc import Callable

import zmq

from mq.transport import sockets
from mq.transport.keys import Key, public_bytes, public_text
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog
from mq.transport.sockets import Context, Frames, Socket
from mq.transport.zmq_port import ZmqPort

CONNECTION_ID_BYTES = 16
"""Replies go to whoever claims a connection's id, and those that ZeroMQ gives can be guessed. So
on a secured cluster each peer draws its own."""

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_MAX_HELD = 4096


def present(unconnected: Socket, key: Key | None) -> None:
    """Connect with this key, and to its cluster alone. Without a key, stay plain."""
    if key is not None:
        unconnected.curve_serverkey = public_bytes(key.cluster)
        unconnected.curve_publickey = public_bytes(key.public)
        unconnected.curve_secretkey = key.secret
        unconnected.routing_id = b"\x01" + os.urandom(CONNECTION_ID_BYTES - 1)


def admit_nodes(loop: Loop, unbound: Socket, key: Key | None, port: str) -> None:
    """Let only the cluster key connect. Without a key, stay plain."""
    if key is not None:
        CurveAuthenticator(loop, unbound, key, port, admits=lambda _: False).open()


class CurveAuthenticator:
    """Secures a ROUTER before it is bound. A context has one at most.

    A key is turned away in the handshake, because ZeroMQ buffers an unfinished message from anyone
    who got further, without limit.
    """

    def __init__(
        self, loop: Loop, unbound: Socket, key: Key, port: str, admits: Callable[[str], bool]
    ) -> None:
        self._cluster_key = key.public
        self._port_name = port
        self._admits = admits
        self._refusals = RefusalLog()
        self._is_open = False
        self._held: deque[list[bytes]] = deque(maxlen=_MAX_HELD)
        context: Context = unbound.context
        handler = sockets.router(context, send_queue=0, receive_queue=0)
        handler.bind(_ZAP_ENDPOINT)
        self._handler = ZmqPort(loop, handler, self._receive)
        unbound.curve_server = True
        unbound.curve_secretkey = key.secret
        unbound.zap_domain = b"mq"
        unbound.set(zmq.ZAP_ENFORCE_DOMAIN, 1)  # Or else, with the handler gone, any key gets in.
        # A peer that reconnects keeps its id, and its last connection may not have timed out yet.
        unbound.router_handover = True

    def open(self) -> None:
        """Handshakes wait for this, so that a node that knows no keys yet refuses nobody."""
        self._is_open = True
        while self._held:
            self._reply(self._held.popleft())

    def _receive(self, frames: Frames) -> None:
        self._held.append([bytes(frame) for frame in frames])
        if self._is_open:
            self._reply(self._held.pop())

    def _reply(self, request: list[bytes]) -> None:
        session, empty, version, number, _domain, host, _id, _mechanism, proved = request
        key = public_text(proved)
        if key == self._cluster_key or self._admits(key):
            verdict = b"200", b"", key.encode()
        else:
            verdict = b"400", b"", b""
            self._refusals.add(
                f"{host.decode()} came to the {self._port_name} port with the key {key}, "
                "which is not allowed there."
            )
        self._handler.send(session, empty, version, number, *verdict, b"")
