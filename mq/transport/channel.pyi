from collections.abc import Sequence

import zmq

from mq.protocol.wire import Buffer

LARGE_FRAME_BYTES: int
"""Frames of this size and more are never copied, going out or coming in."""

def release_sent() -> None:
    """Let go of the large frames that have left. Every send and receive does this too."""

def tcp_counts(fd: int) -> tuple[int, int, bool] | None:
    """The bytes read from a TCP connection, those that its peer has acknowledged, and whether the
    kernel has more to send. `None` if the descriptor is no connection."""

class Traffic:
    """The whole messages of one connection, in bytes on the wire."""

    messages: int
    """Those received."""

    received_bytes: int
    sent_bytes: int

class Channel:
    """The socket's descriptor is edge-triggered. Receive until nothing is left before waiting on
    it, and again after a send, which can swallow the edge. Use it no more once the socket
    is closed by other means."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None: ...
    def send(self, frames: Sequence[Buffer]) -> bool:
        """Queue one message, or return False if its peer is absent or has a full queue.

        A large frame must stay as it is while anything refers to it.
        """

    def receive(self) -> list[bytes | memoryview] | None:
        """The frames of the next message, if there is one. The large ones are memoryviews."""

    def has_message(self) -> bool:
        """If false, the descriptor will signal the next, as when `receive` has found none."""

    def count_traffic(self) -> None:
        """From now on. Only for a ROUTER, whose mechanism is set."""

    def traffic(self, fd: int) -> Traffic: ...
    def forget_traffic(self, fd: int) -> None: ...
    def close(self) -> None: ...
