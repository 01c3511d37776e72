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


def with_owner(
    context: GroupContext, stored: GroupPartition, member_key: str | None
) -> GroupPartition:
    """Under a new number, which voids the commits that are still on their way."""
    number = context.draw_number() if member_key else 0
    return replace(
        stored,
        owner=member_key,
        ownership_number=number,
        sequence=None,
        revoked=None,
        next_owner=None,
    )


def move_towards(
    context: GroupContext, group: Group, partition: PartitionId, target: str | None
) -> None:
    """Take the next step that brings a partition to this seat, or to none."""
    stored = group.partitions.get(partition, UNTOUCHED)
    owner = group.native_members.get(stored.owner) if stored.owner else None
    if target == stored.destination:
        return
    if owner is None or owner.away:
        stored = with_owner(context, stored, target)
    else:
        stored = replace(stored, revoked=stored.revoked or context.draw_number(), next_owner=target)
    context.write_partition(group, partition, stored)


def release(
    context: GroupContext, group: Group, partition: PartitionId, *, abandoned: bool
) -> None:
    """The owner has let go, or is gone."""
    stored = group.partitions[partition]
    next_owner = (
        stored.next_owner if may_own(context, group, stored.next_owner, partition) else None
    )
    stored = replace(stored, abandoned=stored.abandoned or abandoned)
    context.write_partition(group, partition, with_owner(context, stored, next_owner))
    if next_owner is None:
        context.unbalanced[group.name] = None


def may_own(
    context: GroupContext, group: Group, member_key: str | None, partition: PartitionId
) -> bool:
    member = group.native_members.get(member_key) if member_key else None
    topic = context.view.topics.get(partition.topic_id)
    return member is not None and topic is not None and topic.name in member.topics


def publish_assignment(context: GroupContext, group: Group, session: NativeSession) -> None:
    """Give the seat's assignment a new version, and tell the member if it is listening."""
    session.version = context.draw_number()
    if revoked := group.revoking.get(session.member_key):
        latest = max(group.partitions[partition].revoked or 0 for partition in revoked)
        if not session.revocations or session.revocations[-1][0] < latest:
            member = group.native_members[session.member_key]
            seconds = (member.max_poll_interval_ms + member.session_timeout_ms) / 1000
            session.revocations.append((latest, context.clock.now + seconds))
    reply_to_poll(context, group, session)


def reply_to_poll(context: GroupContext, group: Group, session: NativeSession) -> None:
    if session.poll is None or session.poll.seen >= session.version:
        return
    if pending.must_wait(context.pending, group, session.member_key):
        context.pending.waiting[group.name, session.member_key] = None
    else:
        context.reply(session.poll.caller, assignment(context, group, session))
        session.poll = None


def assignment(context: GroupContext, group: Group, session: NativeSession) -> Assignment:
    owned, names = [], {}
    for partition in sorted(group.assigned.get(session.member_key, ())):
        if topic := context.view.topics.get(partition.topic_id):
            names[topic.id] = topic.name
            stored, start = group.partitions[partition], group.topics.get(topic.id)
            added_later = start is None or partition.number >= start.partitions
            committed = stored.committed
            if committed and committed.leader_epoch is None:  # Else the leader tells of the loss.
                committed = cuts.surviving(context.view, partition, stored)
            owned.append(
                PartitionOwnership(
                    partition, stored.ownership_number, committed, added_later, stored.abandoned
                )
            )
    return Assignment(session.version, tuple(owned), names, group.incoming[session.member_key])
