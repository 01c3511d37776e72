from collections.abc import Callable

from mq.protocol.wire import Buffer
from mq.transport.channel import Channel
from mq.transport.loop import Loop
from mq.transport.sockets import Frames, Socket

class Receiver:
    """A compiled subclass reads each message where ZeroMQ put it. See `zmq_port.pxd`."""

class ZmqPort:
    def __init__(
        self, loop: Loop, socket: Socket, receive: Receiver | Callable[[Frames], object]
    ) -> None:
        """A callback is given the frames of each message."""
    @property
    def socket(self) -> Socket: ...
    @property
    def channel(self) -> Channel: ...
    def send(self, *frames: Buffer) -> bool:
        """See `Channel.send`."""
    def drain(self, messages: int) -> None:
        """Receive now, up to so many, without waiting for the loop."""
    def close(self) -> None: ...
