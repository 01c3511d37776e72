"""A ZeroMQ socket on a loop."""

from collections.abc import Callable

from mq.protocol.wire import Buffer
from mq.transport.channel import Channel
from mq.transport.loop import Loop
from mq.transport.sockets import Frames, Socket

_MESSAGES_PER_TURN = 32


class ZmqPort:
    """A ZeroMQ socket on a loop. `receive` is called with the frames of each message."""

    def __init__(self, loop: Loop, socket: Socket, receive: Callable[[Frames], object]) -> None:
        self.socket = socket
        self._loop = loop
        self._fd = socket.fileno()
        self._channel = Channel(socket)
        self._receive = receive
        self.user_id = self._channel.user_id
        self.source_fd = self._channel.source_fd
        loop.watch(self._fd, self._drain)
        loop.soon(self._drain)

    def send(self, *frames: Buffer) -> bool:
        """See `Channel.send`."""
        # The descriptor is edge-triggered, and a send can swallow the edge of a message.
        self._loop.soon(self._drain)
        return self._channel.send(frames)

    def close(self) -> None:
        self._loop.unwatch(self._fd)
        self._channel.close()

    def _drain(self, messages: int = _MESSAGES_PER_TURN) -> None:
        for _ in range(messages):
            if (frames := self._channel.receive()) is None:
                return
            self._receive(frames)
        self._loop.soon(self._drain)
