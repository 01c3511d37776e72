from collections import deque

from mq.protocol.produce import ProduceResult
from mq.protocol.stats import Traffic
from mq.replica.turn import Role

ACKNOWLEDGE_SECONDS: float
"""How long a batch waits for replicas or the disk before its producer is told to try again."""

class FollowerProgress:
    """What a leader knows of one follower, within one leader epoch."""

    node_epoch: int
    """The node epoch in which it fetched from `offset`; 0 until it has."""

    offset: int
    cleaned_offset: int
    deleted_below: int
    deleting_since: float | None
    """While it has yet to confirm a deletion: when that came, or when it last confirmed one."""

    is_in_isr: bool

    @property
    def behind_since(self) -> float | None:
        """When it last had all that the leader had; `None` while it still does."""

    def fall_behind(self, leader_end: int, now: float) -> None: ...
    def advance(self, node_epoch: int, offset: int, leader_end: int, now: float) -> None: ...
    def await_deletion(self, leader_deleted_below: int, now: float) -> None: ...
    def lags(self, since: float) -> bool: ...

class Waiter:
    """A request that waits for the offsets below `next_offset` to be safe."""

    base_offset: int
    next_offset: int
    deadline: float

    def resolve(self, result: ProduceResult) -> None: ...

def acknowledge(waiters: deque[Waiter], safe_offset: int) -> None: ...

class BaseLeader(Role):
    traffic: Traffic
    internal: bool
    meets_min_isr: bool
    _compacts: bool
    _max_record_bytes: int
    _partition_count: int
    _is_about_to_grow: bool
    _epoch_start: int
    _is_established: bool
    """Every replica that may lead has this log's records of earlier epochs, and no others."""

    _followers_lack_room: bool
    """If so, a new record could not be committed, and would only shrink the ISR."""

    _may_ack_early: bool
    """Whether `acks=1` may be acknowledged before the followers have the batch. The store must
    list this node first, or a change of leader could lose such records unnoticed."""

    _followers: dict[int, FollowerProgress]
    _awaited_followers: list[FollowerProgress]
    _awaiting_isr: deque[Waiter]
    _awaiting_sync: deque[Waiter]
    _awaiting_deletion: deque[Waiter]

    def advance(self) -> None:
        """Move the high watermark as far as it may go, and acknowledge what is now safe."""

    def _leave_followers_behind(self) -> None: ...
