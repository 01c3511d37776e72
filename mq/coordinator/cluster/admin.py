"""Administrators' requests: their queue, and what drafts each. A repeat changes nothing more."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from random import Random

from mq.coordinator.cluster import partitions, principals, topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.partitions import ShardReports
from mq.coordinator.effects import Reply, Result, Turn
from mq.coordinator.moves import drain, plan
from mq.coordinator.moves.move import IsDropping, start_requested
from mq.protocol.acls import AccessChange
from mq.protocol.control import (
    AcknowledgeLosses,
    AddPartitions,
    AlterTopic,
    CreateTopic,
    DeleteTopic,
    Done,
    ElectAcceptingLoss,
    Election,
    MoveReplicas,
)
from mq.protocol.errors import Busy, Error, Unavailable
from mq.protocol.moves import (
    CancelPlan,
    DrainNode,
    MoveRequest,
    StartPlan,
    ThrottleMoves,
    UndrainNode,
)

TopicRequest = CreateTopic | DeleteTopic | AlterTopic | AddPartitions
Request = (
    TopicRequest
    | MoveReplicas
    | MoveRequest
    | ElectAcceptingLoss
    | AcknowledgeLosses
    | AccessChange
)
_MayBeDry = CreateTopic | AlterTopic | AddPartitions | StartPlan | DrainNode | UndrainNode

MAX_OPEN_REQUESTS = 1024
SETTLE_SECONDS = 30.0


def decide(
    draft: Draft, request: Request, reports: ShardReports, is_dropping: IsDropping, random: Random
) -> Generator[None, None, Result]:
    """Takes an empty draft, which is void if this raises an `Error`. Long work yields often."""
    result: Result = Done()
    match request:
        case CreateTopic():
            topics.create(draft, request, random)
        case DeleteTopic():
            topics.delete(draft, request)
        case AlterTopic():
            topics.alter(draft, request)
        case AddPartitions():
            topics.add_partitions(draft, request, random)
        case MoveReplicas():
            start_requested(draft, request, is_dropping)
        case StartPlan():
            result = yield from plan.start(draft, request)
        case CancelPlan():
            yield from plan.cancel(draft, request)
        case ThrottleMoves():
            plan.throttle(draft, request)
        case DrainNode():
            result = drain.drain(draft, request)
        case UndrainNode():
            result = drain.undrain(draft, request)
        case AcknowledgeLosses():
            draft.acknowledge_losses(request.through_ms)
        case ElectAcceptingLoss():
            result = _elect(draft, request, reports)
        case _:
            result = principals.decide(draft, request)
    return result


def is_dry_run(request: Request) -> bool:
    """Whether its draft is to be thrown away."""
    return isinstance(request, _MayBeDry) and request.dry_run


def _elect(
    draft: Draft, request: ElectAcceptingLoss, reports: ShardReports
) -> tuple[Election, ...]:
    """Partitions that have a leader, or no live replica, are left as they are."""
    asked = [topics.find_partition(draft, each) for each in dict.fromkeys(request.partitions)]
    draft.unsettled.update((partition.id, None) for partition in asked)
    partitions.settle(draft, reports)  # An election that loses nothing may have become possible.
    held = []
    for partition in [draft.partition(each.id) for each in asked]:
        if partition.leader is not None or not partitions.usable_replicas(draft, partition):
            continue
        cause = "an operator accepted the loss"
        election = partitions.elect_accepting_loss(draft, partition, reports, cause)
        if election is None:
            raise Unavailable(
                f"The live replicas of {draft.state.view.name_of(partition.id)} have not all said "
                "how far their logs reach. Try again shortly."
            )
        held.append(election)
    return tuple(held)


@dataclass(frozen=True)
class _Stored:
    reply: Reply
    revision: int
    deadline: float


class AdminQueue:
    """Holds each request until its turn, and its reply until every live node has the change."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._queued: deque[tuple[object, Request]] = deque()
        self._begun: list[object] = []
        """The caller whose request is being stored, unless it was failed meanwhile."""

        self._stored: deque[_Stored] = deque()

    @property
    def any_queued(self) -> bool:
        return bool(self._queued)

    @property
    def any_stored(self) -> bool:
        return bool(self._stored)

    def add(self, caller: object, request: Request) -> None:
        if len(self._queued) + len(self._stored) < MAX_OPEN_REQUESTS:
            self._queued.append((caller, request))
        else:
            error = Busy("The coordinator has too many requests open. Try again shortly.")
            self._turn.emit(Reply(caller, error))

    def begin(self) -> Request:
        caller, request = self._queued.popleft()
        self._begun = [caller]
        return request

    def finish(self, result: Result, revision: int) -> None:
        """The request last begun is decided, and the store has confirmed that as of `revision`."""
        for caller in self._begun:
            reply = Reply(caller, result)
            if isinstance(result, Error):
                self._turn.emit(reply)
            else:
                self._stored.append(_Stored(reply, revision, self._turn.now + SETTLE_SECONDS))
        self._begun = []

    def send_replies(self, settled: int) -> None:
        while self._stored and self._stored[0].revision <= settled:
            self._turn.emit(self._stored.popleft().reply)
        while self._stored and self._stored[0].deadline <= self._turn.now:
            error = Unavailable("The change is stored, but a node has yet to apply it. Try again.")
            self._turn.emit(Reply(self._stored.popleft().reply.caller, error))

    def fail_all(self, error: Error) -> None:
        """With a retriable error: some of them are stored, or may be."""
        stored = [each.reply.caller for each in self._stored]
        for caller in [*stored, *self._begun, *(caller for caller, _ in self._queued)]:
            self._turn.emit(Reply(caller, error))
        self._stored.clear()
        self._begun.clear()
        self._queued.clear()
