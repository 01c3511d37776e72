"""Why handshakes with a node fail: it refuses this client, or it is just not there.

ZeroMQ says so only for a key that is not allowed. A node that expects another mechanism, or has
another key, simply hangs up, and so does a proxy with nobody behind it. The node's greeting
(ZMTP, RFC 23), read on a connection of its own, tells these apart.
"""

import math
from typing import Literal

import zmq

from mq.protocol.errors import Unauthorized
from mq.transport import sockets
from mq.transport.address import Address
from mq.transport.channel import Channel
from mq.transport.keys import Key
from mq.transport.sockets import Context

Mechanism = Literal["NULL", "CURVE", "other"]

_OPENING = b"\xff" + bytes(8) + b"\x7f\x03"
"""The signature and the major version, which a peer answers with its whole greeting."""

_MECHANISM = slice(12, 32)
_FAILURES_FOR_WRONG_KEY = 3
_FAILURE_WINDOW_SECONDS = 5.0
"""A node that is starting holds a handshake until ZeroMQ gives up, which takes 30 s."""


class GreetingProbe:
    """Reads the mechanism that a node greets with."""

    def __init__(self, context: Context, address: Address) -> None:
        self.socket = sockets.stream(context)
        self._channel = Channel(self.socket)
        self._greeting = b""
        sockets.connect(self.socket, address)

    def read(self) -> Mechanism | None:
        """Call whenever the socket's descriptor is readable, and once at first."""
        while frames := self._channel.receive():
            peer, data = frames
            self._greeting = self._greeting + data if data else b""
            if not data:  # A connection has begun, or has ended.
                self._channel.send((peer, _OPENING))
            elif len(self._greeting) >= _MECHANISM.stop:
                name = self._greeting[_MECHANISM].rstrip(b"\0")
                return "CURVE" if name == b"CURVE" else "NULL" if name == b"NULL" else "other"
        return None


class HandshakeFailures:
    """The failed handshakes with one address since the last that succeeded."""

    EVENTS = (
        zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    )

    def __init__(self, address: Address, key: Key | None) -> None:
        self._address = address
        self._key = key
        self._count = 0
        self._failed_at = -math.inf

    def not_allowed(self) -> Unauthorized:
        public = self._key.public if self._key else "KEY"
        return Unauthorized(
            f"The node at {self._address} does not allow this key: it is unknown or revoked. "
            f"An administrator can run `mq key allow NAME {public}`."
        )

    def judge(self, greeted_with: Mechanism, now: float) -> Unauthorized | None:
        """The refusal, if that is proved by a greeting that came after a failed handshake."""
        if greeted_with == "CURVE" and self._key is None:
            return Unauthorized(
                f"The node at {self._address} admits only clients with a key. Give a key file as "
                "`credentials`, --credentials or $MQ_CREDENTIALS."
            )
        if greeted_with == "NULL" and self._key is not None:
            return Unauthorized(
                f"The node at {self._address} has no key, so it cannot prove that it is this "
                "key's cluster. Check the address, or connect without credentials."
            )
        if greeted_with != "CURVE":
            return None
        self._count = self._count + 1 if now < self._failed_at + _FAILURE_WINDOW_SECONDS else 1
        self._failed_at = now
        if self._count < _FAILURES_FOR_WRONG_KEY:
            return None
        return Unauthorized(
            f"The node at {self._address} does not have the cluster key that this key file "
            "names. Check the address, or get the cluster's public key from its administrator."
        )

    def clear(self) -> None:
        self._count = 0
