"""The requests that drain nodes and move replicas in bulk, and their replies.

The active coordinator answers them all. Each is safe to repeat.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from mq.protocol.control import Done, Request, Throttle
from mq.protocol.limits import MAX_NODES

DEFAULT_THROTTLE = 100 << 20
"""Bytes a second: under a tenth of a 10 Gbit/s link."""

PlanId = Annotated[int, Meta(ge=1, lt=1 << 53)]


class Rebalance(Struct, frozen=True, tag="Rebalance"):
    def __str__(self) -> str:
        return "rebalance"


class RemoveNodes(Struct, frozen=True, tag="RemoveNodes"):
    nodes: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_NODES)]
    """In ascending order."""

    def __str__(self) -> str:
        return f"removal of node{'s' * (len(self.nodes) > 1)} {', '.join(map(str, self.nodes))}"


class SetReplicas(Struct, frozen=True, tag="SetReplicas"):
    topic: str
    replicas: int

    def __str__(self) -> str:
        return f"change of {self.topic} to {self.replicas} replica{'s' * (self.replicas != 1)}"


Goal = Rebalance | RemoveNodes | SetReplicas


class Move(Struct, frozen=True):
    """A partition's replicas before and after a move, each with the preferred leader first."""

    topic: str
    partition: int
    replicas: tuple[int, ...]
    target: tuple[int, ...]
    copy_bytes: int | None = None
    """The partition's size for each new replica; `None` if its leader has not told."""


class StartPlan(Request[tuple[Move, ...]], frozen=True, tag="StartPlan"):
    """Store the moves that lead to a goal. One plan runs at a time.

    If the running plan has this goal it goes on as it is, and the reply is what it has left.
    """

    id: PlanId
    """Drawn at random by the client, so that a repeat does not start an ended plan again."""

    goal: Goal
    throttle: Throttle | None
    dry_run: bool = False


class CancelPlan(Request[Done], frozen=True, tag="CancelPlan"):
    """Forget the moves that wait, and undo those under way. Finished ones stay."""

    id: PlanId


class ThrottleMoves(Request[Done], frozen=True, tag="ThrottleMoves"):
    """For every move under way, and the rest of the running plan."""

    throttle: Throttle | None


class PlanState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"


class PlanProgress(Struct, frozen=True):
    """How far a rebalance, a removal or a change of replica count has come."""

    id: int
    goal: str
    state: PlanState
    moves: int
    moves_done: int
    throttle: int | None
    """The bytes a second that each node may send, and receive, for new replicas."""


class MoveProgress(Struct, frozen=True):
    """A move under way. The sizes are estimates, and `None` until its leader has reported."""

    topic: str
    partition: int
    replicas: tuple[int, ...]
    target: tuple[int, ...]
    planned: bool
    """Whether it is one of the plan's."""

    copy_bytes: int | None
    copied_bytes: int | None
    obstacle: str | None
    """Why it will not end as things stand, and what to do."""


class MoveStatus(Struct, frozen=True):
    """The latest plan, and every move under way."""

    plan: PlanProgress | None
    moves: tuple[MoveProgress, ...]
    obstacles: tuple[str, ...]
    """Why moves stand still or cannot begin, and what to do. The first few."""

    @property
    def at_rest(self) -> bool:
        """Whether no plan runs and no replica moves."""
        return not self.moves and (self.plan is None or self.plan.state is not PlanState.RUNNING)


class DescribeMoves(Request[MoveStatus], frozen=True, tag="DescribeMoves"):
    pass


class Handover(Struct, frozen=True):
    """A partition's leadership passing from one node to another."""

    topic: str
    partition: int
    leader: int
    successor: int


class DrainNode(Request[tuple[Handover, ...]], frozen=True, tag="DrainNode"):
    """Take a node's leaderships away, and keep new ones and new replicas off it."""

    node: int
    force: bool = False
    """Even if stopping the node would leave partitions below their minimum ISR."""

    dry_run: bool = False


class UndrainNode(Request[tuple[Handover, ...]], frozen=True, tag="UndrainNode"):
    """The reply has the handovers that are possible now. Others follow as the node catches up."""

    node: int
    dry_run: bool = False


MoveRequest = StartPlan | CancelPlan | ThrottleMoves | DrainNode | UndrainNode
"""Those that change something."""
