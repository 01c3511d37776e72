"""A listener in the test's own process, with APIs that the test answers by hand."""

import socket
import struct
import time
from contextlib import ExitStack, suppress

from mq.kafka.apis import Api, ApiTable
from mq.kafka.connections.listener import KafkaListener
from mq.kafka.connections.stream import PlainStream
from mq.kafka.limits import MAX_REQUEST_BYTES, Limits
from mq.transport.loop import Loop
from tests.kafka.raw import PATIENCE_SECONDS, frame

ECHO, PIPELINED, ALONE, BROKEN = 1000, 1001, 1002, 1003


class Rig(ExitStack):
    def __init__(
        self, make_opener=lambda loop, limits: PlainStream, more_apis=lambda rig: (), **limits
    ):
        super().__init__()
        self.loop = Loop()
        self.calls = []
        """The calls of `PIPELINED` and `ALONE` that have begun."""

        self._listening = self.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        version = range(1)
        table = (
            Api(ECHO, "Echo", version, echo, pipelined=True, max_bytes=MAX_REQUEST_BYTES),
            Api(PIPELINED, "Pipelined", version, self.calls.append, pipelined=True),
            Api(ALONE, "Alone", version, self.calls.append),
            *more_apis(self),
            Api(BROKEN, "Broken", version, lambda call: 1 / 0),
        )
        limits = Limits(**limits)
        self.listener = KafkaListener(
            self.loop,
            self._listening,
            ApiTable(table).find,
            make_opener(self.loop, limits),
            limits,
        )
        self.listener.open()
        self.callback(self.listener.close)

    def connect(self):
        return Peer(self, self.enter_context(socket.create_connection(self.address)))

    @property
    def address(self):
        return self._listening.getsockname()

    def until(self, holds):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            assert time.monotonic() < deadline
            self.loop.turn(0.005)

    def settle(self):
        """Enough turns for all that has been sent to be seen."""
        for _ in range(20):
            self.loop.turn(0)


def echo(call):
    call.reply(bytes(call.body))


class Peer:
    def __init__(self, rig, connected):
        self.socket = connected
        self.closed = False
        self._rig = rig
        self._unsent = memoryview(b"")
        self._received = bytearray()
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data):
        """Returns once the socket has taken it all, or is closed."""
        self.offer(data)
        self._rig.until(self.push)

    def offer(self, data):
        self._unsent = memoryview(data)

    def push(self):
        """True once nothing that was offered is left."""
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except ConnectionError:
            return True
        return not self._unsent

    def has_reply(self):
        try:
            with suppress(BlockingIOError):
                while data := self.socket.recv(1 << 20):
                    self._received += data
                self.closed = True
        except ConnectionError:
            self.closed = True
        return len(self._received) >= 4 + int.from_bytes(self._received[:4])

    def receive(self):
        """The correlation id and the body of the next reply."""
        self._rig.until(lambda: self.has_reply() or self.closed)
        size, correlation_id = struct.unpack_from(">ii", self._received)
        body = bytes(self._received[8 : 4 + size])
        del self._received[: 4 + size]
        return correlation_id, body

    def is_closed(self):
        self.has_reply()
        return self.closed

    def is_served(self, body=b"hello"):
        self.send(frame(ECHO, 0, body, correlation_id=7))
        return self.receive() == (7, body)
