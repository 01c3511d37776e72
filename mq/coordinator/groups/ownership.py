"""How a partition of a native group passes from one owner to the next, and what members are told.

    State      Event                                     Next state                   Function
    UNOWNED    The balancer picks a member               ASSIGNED                     move_towards
    ASSIGNED   It picks another member, or none          REVOKING                     move_towards
    REVOKING   It changes its mind                       REVOKING, to the new choice  move_towards
    REVOKING   The owner confirms that it has let go     ASSIGNED to the next owner,  release
                                                         or UNOWNED without one
    Any        The owner is removed                      The same                     release

A revocation is never taken back: only the next owner can change. A static member that is away has
nothing to let go of, so its partitions move as if they were unowned.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from mq.coordinator.groups import assignor
from mq.coordinator.groups.context import GroupContext, NativeSession
from mq.coordinator.groups.records import GroupPartition, Ownership, TopicKey, TopicStart
from mq.coordinator.groups.state import Group, surviving_offset
from mq.protocol.groups import Assignment, PartitionOwnership
from mq.protocol.metadata import PartitionId

UNTOUCHED = GroupPartition()

STEPS_PER_SLICE = 10_000
"""A step takes about a microsecond."""

_STEPS_PER_WRITE = 10


def with_owner(context: GroupContext, stored: GroupPartition, key: str | None) -> GroupPartition:
    """Draws a new ownership number, which voids the commits that are still on their way."""
    number = context.log.draw_number() if key else 0
    return replace(
        stored, owner=key, ownership_number=number, sequence=None, revoked=None, next_owner=None
    )


def move_towards(
    context: GroupContext, group: Group, partition: PartitionId, target: str | None
) -> None:
    """Take the next step that brings a partition to this member, or to none."""
    stored = group.partitions.get(partition, UNTOUCHED)
    owner = group.native_members.get(stored.owner) if stored.owner else None
    if target == stored.destination:
        return
    match Ownership.UNOWNED if owner is None or owner.away else stored.state:
        case Ownership.UNOWNED:
            stored = with_owner(context, stored, target)
        case Ownership.ASSIGNED:
            stored = replace(stored, revoked=context.log.draw_number(), next_owner=target)
        case Ownership.REVOKING:
            stored = replace(stored, next_owner=target)
    context.write_partition(group, partition, stored)


def release(
    context: GroupContext, group: Group, partition: PartitionId, *, abandoned: bool
) -> None:
    """The owner has let go, or is gone."""
    stored = group.partitions[partition]
    wanted = stored.next_owner
    next_owner = wanted if _may_own(context, group, wanted, partition) else None
    stored = replace(stored, abandoned=stored.abandoned or abandoned)
    context.write_partition(group, partition, with_owner(context, stored, next_owner))
    if next_owner is None:
        context.unbalanced[group.name] = None


def _may_own(context: GroupContext, group: Group, key: str | None, partition: PartitionId) -> bool:
    member = group.native_members.get(key) if key else None
    topic = context.view.topics.get(partition.topic_id)
    return member is not None and topic is not None and topic.name in member.topics


def publish_assignment(context: GroupContext, group: Group, session: NativeSession) -> None:
    """Give the member's assignment a new version, and tell the member if it is polling."""
    session.version = context.log.draw_number()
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
    if context.pending.must_wait(group, session.member_key):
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
                committed = surviving_offset(context.view, partition, stored)
            owned.append(
                PartitionOwnership(
                    partition, stored.ownership_number, committed, added_later, stored.abandoned
                )
            )
    return Assignment(session.version, tuple(owned), names, group.incoming[session.member_key])


class Balancer:
    """Brings groups in line with their members and topics, one at a time and a slice at a time.

    Requests are served between slices, so each step checks its plan against the present. Whatever
    spoils a plan also marks the group as unbalanced again.
    """

    def __init__(self, context: GroupContext) -> None:
        self._context = context
        self._work: Iterator[int] = iter(())
        self.current: str | None = None
        """The group being balanced. Its members hear nothing new until it is done."""

    @property
    def has_work(self) -> bool:
        return self.current is not None or bool(self._context.unbalanced)

    def run_slice(self) -> None:
        context, steps = self._context, 0
        while self.has_work and steps < STEPS_PER_SLICE:
            if self.current is None:
                self.current = next(iter(context.unbalanced))
                del context.unbalanced[self.current]
                self._work = self._balance(self.current)
            taken = next(self._work, None)
            if taken is None:
                self.current = None
            steps += taken or 1

    def _balance(self, name: str) -> Iterator[int]:
        context = self._context
        if (group := context.state.groups.get(name)) is None:
            return
        yield from self._drop_deleted_topics(group)
        sessions = [context.sessions[name, key] for key in group.native_members]
        members = group.native_members
        topics = {key: context.topics_named(each.topics) for key, each in members.items()}
        counts = {topic.id: topic.partition_count for each in topics.values() for topic in each}
        for topic_id in counts:
            if topic_id not in group.topics:  # It was made after the group subscribed.
                context.write(TopicKey(name, topic_id), TopicStart(0))
        owners = {each: key for key, held in group.assigned.items() for each in held}
        revoked = [each for held in group.revoking.values() for each in held]
        promised = {each: key for each in revoked if (key := group.partitions[each].next_owner)}
        subscriptions = {key: [topic.id for topic in each] for key, each in topics.items()}
        target = yield from assignor.assign(subscriptions, counts, owners | promised, promised)

        for partition in [*target, *(each for each in (*owners, *revoked) if each not in target)]:
            key = target.get(partition)
            if key is not None and key == owners.get(partition):
                yield 1
                continue
            if key is None or _may_own(context, group, key, partition):
                if context.state.groups.get(name) is not group:
                    return
                move_towards(context, group, partition, key)
            yield _STEPS_PER_WRITE
        for session in sessions:
            if not session.version and context.sessions.get((name, session.member_key)) is session:
                context.changed_assignments.get(name, {}).pop(session.member_key, None)
                publish_assignment(context, group, session)
                yield _STEPS_PER_WRITE + len(group.assigned.get(session.member_key, ()))

    def _drop_deleted_topics(self, group: Group) -> Iterator[int]:
        context = self._context
        existing = context.view.topics
        for partition in [each for each in group.partitions if each.topic_id not in existing]:
            if partition in group.partitions:
                context.write_partition(group, partition, None)
                yield _STEPS_PER_WRITE
        for topic_id in [each for each in group.topics if each not in existing]:
            context.write(TopicKey(group.name, topic_id), None)
            yield _STEPS_PER_WRITE
