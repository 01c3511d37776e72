"""The dangerous moments of a run, and the blows that wait for them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


class Moment(enum.Enum):
    """Each concerns a partition, its leader and one other replica."""

    RANDOM = "a random time"
    ELECTED = "just after an election"
    JOINING = "a proposal to add the other replica is open"
    LEAVING = "a proposal to drop the other replica is open"
    BELOW_MINIMUM = "the ISR has just fallen below the minimum"
    LEADERLESS = "nobody leads; the last leader stands for the leader"
    ASKED_TO_GROW = "an operator asks for more partitions"
    GROWING = "a growth is stored, and no node has heard of it"
    HANDLING = "a member of a group has records in hand"
    WRITING = "a program begins to write in a transaction"
    ENDING = "a program is about to commit or abort"


class Role(enum.Enum):
    LEADER = enum.auto()
    OTHER = enum.auto()
    COORDINATOR = enum.auto()


@dataclass(frozen=True)
class Blow:
    fault: Callable
    role: Role
    within_seconds: float = 0.0
    """It falls at a random time from half of this to all of it."""

    lasts_seconds: float | None = None


@dataclass(frozen=True)
class Ambush:
    moment: Moment
    chance: float
    blows: tuple[Blow, ...]
