"""Hands an administrator's request to what drafts it. A repeat changes nothing more."""

from collections.abc import Generator
from random import Random

from mq.coordinator.cluster import partitions, principals, topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.reports import ShardReports
from mq.coordinator.effects import Result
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
from mq.protocol.errors import Unavailable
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
