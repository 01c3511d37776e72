from collections.abc import Callable

from mq.protocol.wire import Header
from mq.ring import RingFiles, RingWriter
from mq.transport.loop import Loop

MAX_MESSAGE_BYTES: int
"""The largest reply leaves room for what goes before it."""

def envelope_prefix(client: bytes, header: bytes) -> bytes:
    """What goes before the body."""

class RingPort:
    """A compiled subclass overrides `receive` and sends as `ring_port.pxd` describes."""

    def __init__(
        self,
        loop: Loop,
        incoming: RingFiles,
        outgoing: RingFiles,
        receive: Callable[[bytes, Header, memoryview], object] | None = None,
    ) -> None:
        """Unless it is overridden, `receive` is called with each message's client, header and
        body. The body is valid during the call only."""
    @property
    def writer(self) -> RingWriter: ...
    def drain(self) -> None:
        """Receive what is ready, up to a turn's worth. The loop calls it."""
    def on_room(self) -> None:
        """Called when the writer's backlog has gone into the ring."""
