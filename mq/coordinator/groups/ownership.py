"""The steps by which a partition passes from one owner to the next, and what members hear of it.

    unowned ──grant──► granted ──revoke──► revoked ──pass on──► granted to the heir, or unowned

A revocation is never taken back: only its heir can change.
"""

from msgspec.structs import replace

from mq.coordinator.groups import cuts, pending
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import GroupPartition
from mq.coordinator.groups.sessions import NativeSession
from mq.coordinator.groups.state import Group
from mq.protocol.groups import Assignment, PartitionOwnership
from mq.protocol.metadata import PartitionId

UNTOUCHED = GroupPartition()


def granted(context: GroupContext, progress: GroupPartition, seat: str | None) -> GroupPartition:
    """Under a new number, which voids the commits that are still on their way."""
    grant = context.stamp() if seat else 0
    return replace(progress, owner=seat, grant=grant, sequence=None, revoked=None, heir=None)


def steer(context: GroupContext, group: Group, partition: PartitionId, target: str | None) -> None:
    """Take the next step that brings a partition to this seat, or to none."""
    progress = group.partitions.get(partition, UNTOUCHED)
    owner = group.seats.get(progress.owner) if progress.owner else None
    if target == progress.destination:
        return
    if owner is None or owner.away:
        progress = granted(context, progress, target)
    else:
        progress = replace(progress, revoked=progress.revoked or context.stamp(), heir=target)
    context.write_progress(group, partition, progress)


def pass_on(
    context: GroupContext, group: Group, partition: PartitionId, *, abandoned: bool
) -> None:
    """The owner has let go, or is gone."""
    progress = group.partitions[partition]
    heir = progress.heir if may_own(context, group, progress.heir, partition) else None
    progress = replace(progress, abandoned=progress.abandoned or abandoned)
    context.write_progress(group, partition, granted(context, progress, heir))
    if heir is None:
        context.unbalanced[group.name] = None


def may_own(context: GroupContext, group: Group, seat: str | None, partition: PartitionId) -> bool:
    member = group.seats.get(seat) if seat else None
    topic = context.view.topics.get(partition.topic_id)
    return member is not None and topic is not None and topic.name in member.topics


def announce(context: GroupContext, group: Group, session: NativeSession) -> None:
    """Give the seat's assignment a new version, and tell the member if it is listening."""
    session.version = context.stamp()
    if revoked := group.revoked.get(session.seat):
        latest = max(group.partitions[partition].revoked or 0 for partition in revoked)
        if not session.revocations or session.revocations[-1][0] < latest:
            seat = group.seats[session.seat]
            seconds = (seat.max_poll_interval_ms + seat.session_timeout_ms) / 1000
            session.revocations.append((latest, context.clock.now + seconds))
    answer_poll(context, group, session)


def answer_poll(context: GroupContext, group: Group, session: NativeSession) -> None:
    if session.poll is None or session.poll.seen >= session.version:
        return
    if pending.must_wait(context.pending, group, session.seat):
        context.pending.waiting[group.name, session.seat] = None
    else:
        context.reply(session.poll.caller, assignment(context, group, session))
        session.poll = None


def assignment(context: GroupContext, group: Group, session: NativeSession) -> Assignment:
    grants, names = [], {}
    for partition in sorted(group.granted.get(session.seat, ())):
        if topic := context.view.topics.get(partition.topic_id):
            names[topic.id] = topic.name
            progress, beginning = group.partitions[partition], group.topics.get(topic.id)
            added_later = beginning is None or partition.number >= beginning.partitions
            bookmark = progress.bookmark
            if bookmark and bookmark.leader_epoch is None:  # Else the leader tells of the loss.
                bookmark = cuts.surviving(context.view, partition, progress)
            grants.append(
                PartitionOwnership(
                    partition, progress.grant, bookmark, added_later, progress.abandoned
                )
            )
    return Assignment(session.version, tuple(grants), names, group.awaited[session.seat])
