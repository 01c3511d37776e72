from collections.abc import Callable

from mq.log import Log
from mq.protocol.fetch import Diverged
from mq.protocol.metadata import Partition
from mq.protocol.replication import LostTail
from mq.replica.context import ShardContext
from mq.replica.turn import Role

class Follower(Role):
    def __init__(
        self,
        context: ShardContext,
        state: Partition,
        log: Log,
        cut: Callable[[Callable[[Callable[[], None]], None]], None],
    ) -> None:
        """`cut` ends this follower, and runs a cut of the log, which it gives a callback. A new
        follower begins when that is durable."""

    @property
    def lost_tail(self) -> LostTail | None: ...
    @property
    def is_idle(self) -> bool: ...
    def update(self, state: Partition) -> None: ...
    def cancel_fetch(self) -> None:
        """Ignore any response to the last position, as its session or this follower is over."""

    def tick(self, now: float) -> None: ...

def truncation_point(log: Log, leader: Diverged) -> int: ...
def can_truncate_to(log: Log, offset: int) -> bool: ...
