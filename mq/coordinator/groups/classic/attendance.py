"""What a coordinator knows about classic groups without storing it: clocks and waiting requests.

Times are by the `ServiceClock`, but for a `HeldRequest`'s.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple


class HeldRequest(NamedTuple):
    """A join while the group is joining, and a sync while it is syncing."""

    caller: object
    deadline: float


@dataclass(slots=True, eq=False)
class ClassicSession:
    topics: tuple[str, ...] = ()
    """Those that its subscription names."""

    expires_at: float = 0.0
    wait: HeldRequest | None = None


@dataclass(slots=True, eq=False)
class RebalanceState:
    """There is one for each group that has classic members."""

    sessions: dict[str, ClassicSession] = field(default_factory=dict)
    """By seat."""

    awaited: set[str] = field(default_factory=set)
    """The seats that have yet to join again or, once that phase is over, to sync."""

    deadline: float = 0.0
    gathers_until: float = 0.0
    """A group's first members wait for others that started with them."""

    began_at: float = 0.0


class Attendance:
    def __init__(self) -> None:
        self.rebalances: dict[str, RebalanceState] = {}
        self.offers: OrderedDict[tuple[str, str], float] = OrderedDict()
        """When each member id that was offered lapses, by group and id. The oldest first."""
