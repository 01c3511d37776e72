import socket

from mq.protocol.wire import Buffer

class ByteStream:
    """No call waits: each raises `BlockingIOError` instead. Any other `OSError` is the end.

    A subclass in Python has all these methods and `has_pending`.
    """

    key: str
    """What the peer has proved to be, once it has sent something. Empty on an open cluster."""

    wants_write: bool
    """Whether `recv_into` must be called again once the socket is writable."""

    @property
    def has_pending(self) -> bool:
        """Whether `recv_into` has bytes to give although the socket is not readable."""
    def fileno(self) -> int: ...
    def recv_into(self, view: memoryview, /) -> int:
        """Takes all that has come and fits. 0 once the peer has closed."""
    def send(self, buffers: list[Buffer], more: bool, /) -> int:
        """`more` says that a file's bytes follow at once, and can share a packet with these."""
    def send_file(self, fd: int, offset: int, size: int, /) -> int:
        """0 if the file ends at the offset."""
    def close(self) -> None: ...

class PlainStream(ByteStream):
    def __init__(self, peer: socket.socket) -> None: ...
