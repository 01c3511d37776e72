"""Typed messages between a supervisor and its child: lines of JSON on a socket pair."""

import socket
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from mq.transport.loop import Loop

Incoming = TypeVar("Incoming")
_READ_BYTES = 64 << 10


class Pipe(Generic[Incoming]):
    """Never blocks. What the other end has not taken waits here, until it is killed as hung."""

    def __init__(
        self,
        loop: Loop,
        fd: int,
        decoder: "msgspec.json.Decoder[Incoming]",
        receive: Callable[[Incoming], object],
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self._loop = loop
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._decoder = decoder
        self._receive = receive
        self._on_close = on_close
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self.closed = False
        loop.watch(fd, self._on_ready)

    def send(self, message: msgspec.Struct) -> None:
        if not self.closed:
            self._outgoing += msgspec.json.encode(message) + b"\n"
            self._write()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._on_close()

    def _on_ready(self) -> None:
        if self._outgoing and not self.closed:
            self._write()
        if not self.closed:
            self._read()

    def _write(self) -> None:
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outgoing.clear()  # Reading finds the end, after the other side's last words.
        self._loop.watch_for(self._socket.fileno(), True, bool(self._outgoing))

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
            for line in lines:
                self._receive(self._decoder.decode(line))
