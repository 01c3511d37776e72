"""The bytes of one connection, whether plain or encrypted."""

import os
import socket
from collections.abc import Sequence
from typing import Protocol

from mq.protocol.wire import Buffer


class ByteStream(Protocol):
    """No call waits: each raises `BlockingIOError` instead. Any other `OSError` is the end."""

    @property
    def key(self) -> str:
        """What the peer has proved to be, once it has sent something. Empty on an open cluster."""

    @property
    def has_pending(self) -> bool:
        """Whether `recv_into` has bytes to give although the socket is not readable."""

    @property
    def wants_write(self) -> bool:
        """Whether `recv_into` must be called again once the socket is writable."""

    def fileno(self) -> int: ...

    def recv_into(self, view: memoryview, /) -> int:
        """0 once the peer has closed."""

    def send(self, buffers: Sequence[Buffer], more: bool, /) -> int:
        """`more` says that a file's bytes follow at once, and can share a packet with these."""

    def send_file(self, fd: int, offset: int, size: int, /) -> int:
        """0 if the file ends at the offset."""

    def close(self) -> None: ...


class PlainStream:
    key = ""
    has_pending = False
    wants_write = False

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer

    def fileno(self) -> int:
        return self._peer.fileno()

    def recv_into(self, view: memoryview) -> int:
        return self._peer.recv_into(view)

    def send(self, buffers: Sequence[Buffer], more: bool) -> int:
        return self._peer.sendmsg(buffers, (), socket.MSG_MORE if more else 0)

    def send_file(self, fd: int, offset: int, size: int) -> int:
        return os.sendfile(self._peer.fileno(), fd, offset, size)

    def close(self) -> None:
        self._peer.close()
