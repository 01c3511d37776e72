from collections.abc import Callable
from typing import NamedTuple

from mq.ring import RingFiles, RingWriter
from mq.transport.loop import Loop

MAX_MESSAGE_BYTES: int
"""The largest reply leaves room for what goes before it."""

class Envelope(NamedTuple):
    client: bytes
    header: bytes
    body: memoryview

def envelope_prefix(client: bytes, header: bytes) -> bytes:
    """What goes before the body."""

def envelope_prefix_bytes(client: bytes) -> int: ...

class RingPort:
    """A compiled subclass overrides `receive` and sends as `ring_port.pxd` describes."""

    def __init__(
        self,
        loop: Loop,
        incoming: RingFiles,
        outgoing: RingFiles,
        receive: Callable[[Envelope], object] | None = None,
        on_room: Callable[[], object] | None = None,
    ) -> None: ...
    @property
    def writer(self) -> RingWriter: ...
    def drain(self) -> None:
        """Receive what is ready, up to a turn's worth. The loop calls it."""
    def on_room(self) -> None:
        """Called when the writer's backlog has gone into the ring."""
