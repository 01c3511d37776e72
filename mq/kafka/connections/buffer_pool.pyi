from typing import final

from mq.kafka.limits import Limits

@final
class BufferPool:
    def __init__(self, limits: Limits) -> None: ...
    @property
    def allocated_bytes(self) -> int: ...
    def reclaim(self, now: float) -> None:
        """Call a few times a second."""
