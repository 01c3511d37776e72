"""The coordinator's sockets to nodes' routers, over which it is a client of their shards."""

import time
from collections.abc import Callable
from functools import partial

from mq.coordinator.effects import RouterRequest
from mq.protocol import wire
from mq.protocol.errors import Error
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.keys import Key
from mq.transport.loop import Loop
from mq.transport.zmq_port import ZmqPort

IDLE_SECONDS = 30.0
"""A socket that has sent nothing for this long, or twice that at most, is closed."""


class RouterConnections:
    def __init__(
        self,
        loop: Loop,
        context: sockets.Context,
        key: Key | None,
        on_reply: Callable[[int, bytes | Error], None],
    ) -> None:
        self._loop = loop
        self._context = context
        self._key = key
        self._on_reply = on_reply
        self._ports: dict[str, ZmqPort] = {}
        self._used: set[str] = set()
        self._silent_since: dict[str, float] = {}
        loop.every(IDLE_SECONDS, self._close_idle)

    def send(self, request: RouterRequest) -> None:
        """The request may be dropped, in which case the core sends it again."""
        now = time.monotonic()
        if now - self._silent_since.setdefault(request.address, now) > sockets.REDIAL_SECONDS:
            self._close(request.address)
        if request.address not in self._ports:
            socket = sockets.dealer(self._context)
            socket.immediate = False  # The first request waits for the connection.
            curve.present(socket, self._key)
            sockets.connect(socket, Address.parse(request.address))
            self._ports[request.address] = ZmqPort(
                self._loop, socket, partial(self._receive, request.address)
            )
        self._used.add(request.address)
        self._ports[request.address].send(request.header.encode(), request.body)

    def _receive(self, address: str, frames: sockets.Frames) -> None:
        self._silent_since.pop(address, None)
        first, *rest = frames
        body = b"".join(rest)
        try:
            header = wire.decode_header(first)
            reply = wire.decode_error(body) if header.kind is wire.Kind.ERROR else body
        except Error:
            return  # No router sent this, so it counts as silence.
        self._on_reply(header.request_id, reply)

    def _close_idle(self) -> None:
        for address in self._ports.keys() - self._used:
            self._close(address)
        self._used.clear()

    def _close(self, address: str) -> None:
        self._ports.pop(address).close()
        self._silent_since.pop(address, None)
