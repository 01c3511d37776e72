"""A supervisor's connections to the coordinators of its cluster."""

import logging
import time
from collections.abc import Callable

import zmq

from mq.protocol.errors import Error
from mq.protocol.membership import Notice, ToCoordinator, decode_notice, encode
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.keys import Key
from mq.transport.loop import Loop
from mq.transport.zmq_port import ZmqPort

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 10.0


class CoordinatorConnections:
    def __init__(self, loop: Loop, key: Key | None, on_notice: Callable[[Notice], object]) -> None:
        self._loop = loop
        self._key = key
        self._on_notice = on_notice
        self._context = zmq.Context()
        self._ports: dict[str, ZmqPort] = {}
        self._wanted_at: dict[str, float] = {}
        self._failing_since: dict[str, float] = {}
        self._last_complaint = ""
        loop.every(_IDLE_SECONDS, self._close_idle)

    def send(self, address: str, message: ToCoordinator) -> None:
        """Dropped unless the connection is up."""
        self.keep_open(address)
        now = time.monotonic()
        if self._ports[address].send(encode(message)):
            self._failing_since.pop(address, None)
        elif now - self._failing_since.setdefault(address, now) > sockets.REDIAL_SECONDS:
            self._close(address)

    def keep_open(self, address: str) -> None:
        self._wanted_at[address] = time.monotonic()
        if address not in self._ports:
            dealer = sockets.dealer(self._context)
            curve.present(dealer, self._key)
            sockets.connect(dealer, Address.parse(address))
            self._ports[address] = ZmqPort(self._loop, dealer, self._receive)

    def close(self) -> None:
        for address in list(self._ports):
            self._close(address)
        self._context.destroy()

    def _receive(self, frames: sockets.Frames) -> None:
        try:
            notice = decode_notice(bytes(frames[0]))
        except Error as error:
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                logger.warning("Ignoring a coordinator's message. %s", error)
        else:
            self._on_notice(notice)

    def _close_idle(self) -> None:
        for address, wanted_at in list(self._wanted_at.items()):
            if time.monotonic() - wanted_at > _IDLE_SECONDS:
                self._close(address)

    def _close(self, address: str) -> None:
        self._ports.pop(address).close()
        del self._wanted_at[address]
        self._failing_since.pop(address, None)
