"""One connection's TLS, without blocking: its handshake, and then the bytes both ways."""

import os
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress

from mq.protocol.wire import Buffer

_PIECE_BYTES = 64 << 10
"""The most that is copied for one write, and so kept for a client that does not read."""


class TlsStream:
    """A `Stream`. `finish` hears how the handshake ended: with an error, or `None`."""

    def __init__(
        self,
        raw: socket.socket,
        context: ssl.SSLContext,
        finish: Callable[["TlsStream", OSError | None], None],
        on_close: Callable[["TlsStream"], None],
    ) -> None:
        self.key = ""
        self.wants_write = False
        self._socket = context.wrap_socket(raw, server_side=True, do_handshake_on_connect=False)
        self._finish = finish
        self._on_close = on_close
        self._established = False
        self._ended = False
        self._piece: Buffer | None = None
        """What a write began with and could not finish. OpenSSL must be given it again."""

    @property
    def has_pending(self) -> bool:
        return self._ended or (self._established and self._socket.pending() > 0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def peer_certificate(self) -> "ssl._PeerCertRetDictType | None":
        return self._socket.getpeercert()

    def recv_into(self, view: memoryview) -> int:
        """A read gives one record, of 16 KiB at most, so it is repeated while there is room."""
        self.wants_write = False
        filled = 0
        try:
            if not (self._established or self._ended):
                self._shake_hands()
            while filled < len(view) and not self._ended:
                size = self._socket.recv_into(view[filled:])
                filled += size
                self._ended = not size
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
            self.wants_write = isinstance(wish, ssl.SSLWantWriteError)
            if not filled:
                raise BlockingIOError from None
        except OSError:
            if not filled:
                raise
            self._ended = True  # What came before the failure is served, as on a plain socket.
        return filled

    def send(self, buffers: Sequence[Buffer], more: bool) -> int:
        """After `BlockingIOError`, the next call must begin with the same bytes."""
        return self._write(self._piece or _first_piece(buffers))

    def send_file(self, fd: int, offset: int, size: int) -> int:
        """The kernel cannot encrypt it, so a piece is read. As `sendfile`, 0 if the file ends."""
        piece = self._piece or os.pread(fd, min(size, _PIECE_BYTES), offset)
        return self._write(piece) if piece else 0

    def end(self) -> None:
        """Make it read as if the peer had left, so that its connection closes it."""
        self._ended = True
        with suppress(OSError):
            # `SSLSocket.shutdown` would drop the TLS layer, and later writes go in the clear.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._on_close(self)
        if self._established and not self._ended:
            with suppress(OSError, ValueError):
                self._socket.unwrap()  # Says farewell, without waiting for the peer's.
        self._socket.close()

    def _shake_hands(self) -> None:
        try:
            self._socket.do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except OSError as error:
            self._ended = True
            self._finish(self, error)
        else:
            self._established = True
            self._finish(self, None)

    def _write(self, piece: Buffer) -> int:
        self._piece = None
        try:
            return self._socket.send(piece)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            self._piece = piece
            raise BlockingIOError from None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            raise BrokenPipeError from None


def _first_piece(buffers: Sequence[Buffer]) -> bytes:
    """Small buffers are joined, or each would be a record and a packet."""
    parts, room = [], _PIECE_BYTES
    for buffer in buffers:
        parts.append(part := memoryview(buffer)[:room])
        if not (room := room - len(part)):
            break
    return b"".join(parts)
