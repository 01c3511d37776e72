"""What a coordinator knows about members without storing it: clocks, versions and open polls."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mq.protocol.groups import GrowthProgress, StuckRecord
from mq.protocol.metadata import PartitionId


class HeldPoll(NamedTuple):
    """A join or a heartbeat that waits for an assignment above `seen`."""

    caller: object
    seen: int
    deadline: float
    is_join: bool


@dataclass(slots=True, eq=False)
class NativeSession:
    group: str
    member_key: str
    expires_at: float
    """By the `ServiceClock`, as are the deadlines in `revocations`."""

    version: int = 0
    """Of its assignment. It has none until this coordinator has balanced the group with it."""

    poll: HeldPoll | None = None
    sequence: int | None = None
    """Of its latest heartbeat."""

    pattern: str | None = None
    stuck: tuple[StuckRecord, ...] = ()
    passed: dict[PartitionId, GrowthProgress] = field(default_factory=dict)
    revocations: deque[tuple[int, float]] = field(default_factory=deque)
    """Versions that it has yet to confirm as released, each with a deadline."""


class ServiceClock:
    """Runs only while the coordinator can serve, so that nobody expires for its troubles."""

    LONGEST_STEP = 0.25
    """Ticks come more often, so a longer gap means that the process stood still."""

    def __init__(self, now: float) -> None:
        self.now = 0.0
        self._read_at = now

    def advance(self, now: float, *, serving: bool) -> None:
        if serving:
            self.now += min(now - self._read_at, self.LONGEST_STEP)
        self._read_at = now
