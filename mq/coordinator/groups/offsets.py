"""Commits, reads and deletes offsets: for native members, Kafka's clients and transactions.

All three write the same records, so either kind of client can resume from the other's offsets.
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from mq.coordinator.groups import classic_group, limits, native_group, ownership
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.pending import HeldOffset, PendingOffsets
from mq.coordinator.groups.records import GroupPartition, TopicKey
from mq.coordinator.groups.state import Group, offset_metadata_bytes, surviving_offset
from mq.coordinator.internal_topics.state_log import LoadState
from mq.protocol.classic_groups import (
    ClassicMemberIdentity,
    CommitClassic,
    DeleteOffsets,
    FetchedOffsets,
    FetchOffsets,
    Offsets,
)
from mq.protocol.errors import (
    Busy,
    Fenced,
    GroupInUse,
    InstanceFenced,
    PartitionsLost,
    Unavailable,
    UnknownGroup,
)
from mq.protocol.groups import Commit, CommitOffsets, CommitResult
from mq.protocol.metadata import PartitionId, Topic
from mq.protocol.transactions import GroupOffsets


def _is_owner(context: GroupContext, group: Group, key: str, commit: Commit) -> bool:
    stored = group.partitions.get(commit.partition)
    exists = commit.partition.topic_id in context.view.topics
    return bool(
        stored
        and exists
        and (stored.owner, stored.ownership_number) == (key, commit.ownership_number)
    )


def commit_native(context: GroupContext, request: CommitOffsets) -> CommitResult:
    """Store a member's offsets, unless a later owner or a later commit has come first."""
    group, session = native_group.identify(context, request.sender)
    context.pending.refuse_change(group.name, [c.partition for c in request.commits])
    accepted: dict[PartitionId, GroupPartition] = {}
    refused, growth_bytes = [], 0
    for each in {each.partition: each for each in request.commits}.values():
        if not _is_owner(context, group, session.member_key, each):
            refused.append(each.partition)
            continue
        old = group.partitions[each.partition]
        if old.sequence is None or old.sequence < request.sequence:
            abandoned = old.abandoned and not each.recovered
            new = replace(
                old, committed=each.committed, sequence=request.sequence, abandoned=abandoned
            )
            accepted[each.partition] = new
            growth_bytes += offset_metadata_bytes(new) - offset_metadata_bytes(old)
    limits.make_room_for_metadata(context, group, growth_bytes)
    for partition, stored in accepted.items():
        context.write_partition(group, partition, stored)
    deleted = tuple(each for each in refused if each.topic_id not in context.view.topics)
    return CommitResult(tuple(refused), deleted)


def commit_classic(context: GroupContext, request: CommitClassic) -> CommitResult:
    name, offsets = request.sender.group, request.offsets
    _check_classic_committer(context, request.sender, transactional=False)
    context.pending.refuse_change(name, [partition for partition, _ in offsets])
    _make_room_for(context, name, offsets)
    _store_classic(context, name, offsets)
    return CommitResult(tuple(each for each, _ in offsets if each not in context.view.partitions))


def _check_classic_committer(
    context: GroupContext, sender: ClassicMemberIdentity, *, transactional: bool
) -> None:
    """A producer from before KIP-447 cannot name its consumer, so it passes as in Kafka.

    An instance id alone claims no membership: a consumer may have one and never join.
    """
    group = context.state.groups.get(sender.group)
    has_joined = sender.generation is not None or sender.member_id is not None
    if has_joined or (sender.instance_id and group and group.classic_members):
        group, _ = classic_group.identify(context, sender)
        if group.current.phase == "syncing" and not transactional:
            raise classic_group.rebalancing(group)
    elif group and (group.native_members or (group.classic_members and not transactional)):
        raise PartitionsLost(
            f"Group {group.name!r} has members, and only they may commit. Stop them first."
        )


def _make_room_for(context: GroupContext, name: str, offsets: Offsets) -> None:
    """Make room for them, or raise if storing them would pass a limit."""
    group = context.state.groups.get(name) or Group(name)
    limits.make_room(context, name, _topics(context, offsets))
    growth_bytes = sum(
        offset_metadata_bytes(GroupPartition(committed))
        - offset_metadata_bytes(group.partitions.get(partition))
        for partition, committed in dict(offsets).items()
    )
    limits.make_room_for_metadata(context, group, growth_bytes)


def _store_classic(context: GroupContext, name: str, offsets: Offsets, revision: int = 0) -> None:
    """For a group without members, this counts as a seek."""
    topics, group = _topics(context, offsets), context.state.groups.get(name)
    if not topics:
        return
    if group is None or not group.member_count:
        kind = group.kind if group else "kafka"
        group = context.write_metadata(name, context.log.draw_number(), empty=True, kind=kind)
    context.begin_topics(group, topics)
    for partition, committed in offsets:
        if partition in context.view.partitions:
            old = group.partitions.get(partition, GroupPartition())
            new = replace(old, committed=committed, abandoned=False)
            context.write_partition(group, partition, new, revision)


def fetch(context: GroupContext, request: FetchOffsets) -> FetchedOffsets:
    if not context.pending.is_known:
        raise Busy("The coordinator is still learning which transactions are open.")
    limits.refuse_dropped(context, request.group)
    group = context.state.groups.get(request.group) or Group(request.group)
    held = context.pending.by_group.get(request.group, {})
    if request.partitions is None:
        wanted, unstable = sorted(group.partitions), sorted(held)
    else:
        wanted = list(dict.fromkeys(request.partitions))
        unstable = [each for each in wanted if each in held]
    found = ((each, group.partitions.get(each)) for each in wanted)
    kept = ((each, surviving_offset(context.view, each, at)) for each, at in found if at)
    offsets = tuple((each, committed) for each, committed in kept if committed)
    return FetchedOffsets(offsets, tuple(unstable))


def delete(context: GroupContext, request: DeleteOffsets) -> CommitResult:
    if (group := context.state.groups.get(request.group)) is None:
        raise UnknownGroup(f"There is no group {request.group!r}.")
    read, named = _topics_being_read(context, group), dict.fromkeys(request.partitions)
    deleted = [each for each in named if each.topic_id not in read]
    context.pending.refuse_change(group.name, deleted)
    for partition in deleted:
        if partition in group.partitions:
            context.write_partition(group, partition, None)
    touched = {each.topic_id for each in deleted} & group.topics.keys()
    for topic_id in sorted(touched - {each.topic_id for each in group.partitions}):
        context.write(TopicKey(group.name, topic_id), None)
    return CommitResult(tuple(each for each in named if each.topic_id in read))


def _topics_being_read(context: GroupContext, group: Group) -> set[int]:
    """A member may still hold partitions of a topic that it no longer subscribes to."""
    sessions = context.rebalances[group.name].sessions.values() if group.classic_members else ()
    if not all(session.topics for session in sessions):
        raise GroupInUse(f"Group {group.name!r} has members that may read any topic. Stop them.")
    names = classic_group.subscribed_topics(context, group)
    names.update(name for member in group.native_members.values() for name in member.topics)
    owned = [each for key in group.native_members for each in group.owned_by(key)]
    owned += classic_group.owners(context, group)
    return {topic.id for topic in context.topics_named(names)} | {each.topic_id for each in owned}


def _topics(context: GroupContext, offsets: Offsets) -> list[Topic]:
    view = context.view
    ids = dict.fromkeys(each.topic_id for each, _ in offsets if each in view.partitions)
    return [view.topics[topic_id] for topic_id in ids]


class TransactionalOffsets:
    """The groups' side of a transaction. The transaction coordinator calls, in order:

    1. `check` or `check_classic`, before it accepts offsets.
    2. `hold`, once they are in its own record. Nobody else may then move them.
    3. `store`, once the commit is durable.
    4. `release`, once no coordinator will store them again.
    """

    def __init__(self, context: GroupContext) -> None:
        self._context = context
        self._log = context.log
        self._unwritten: deque[tuple[tuple[PendingOffsets, ...], Callable[[], None]]] = deque()

    def check(self, transactional_id: str, offsets: GroupOffsets) -> None:
        """Raise `PartitionsLost` or `Fenced` if they may not be committed, or else why not yet."""
        context = self._context
        if self._log.exists:
            self._require_groups()
        require_ownership(context, offsets)
        if group := context.state.groups.get(offsets.sender.group):
            added_bytes = sum(len(each.committed.metadata.encode()) for each in offsets.commits)
            limits.make_room_for_metadata(context, group, added_bytes)
        partitions = [each.partition for each in offsets.commits]
        context.pending.refuse_change(offsets.sender.group, partitions, transactional_id)

    def check_classic(
        self, by: str, sender: ClassicMemberIdentity, offsets: PendingOffsets
    ) -> None:
        """Raise unless the transactional id may stage these. Its commit checks nothing more."""
        context = self._context
        self._require_groups()
        try:
            _check_classic_committer(context, sender, transactional=True)
        except Fenced as error:
            raise InstanceFenced(str(error)) from None
        _make_room_for(context, offsets.group, _classic_offsets(offsets))
        partitions = [each.partition for each in offsets.commits]
        context.pending.refuse_change(offsets.group, partitions, by)

    def hold(self, transactional_id: str, all_offsets: tuple[PendingOffsets, ...]) -> None:
        for offsets in all_offsets:
            for each in offsets.commits:
                holds = self._context.pending.by_group.setdefault(offsets.group, {})
                holds[each.partition] = HeldOffset(transactional_id, each.ownership_number, offsets)

    def all_are_held(self) -> None:
        """The replay of `__transactions` is over."""
        self._context.pending.is_known = True
        self._reply_to_withheld()

    def store(self, offsets: tuple[PendingOffsets, ...], done: Callable[[], None]) -> None:
        """Write held offsets, whoever owns them by now, and call back once they are durable."""
        self._unwritten.append((offsets, done))

    def release(self, all_offsets: tuple[PendingOffsets, ...]) -> None:
        """Let others move these offsets again, and let new owners begin."""
        by_group = self._context.pending.by_group
        for offsets in all_offsets:
            holds = by_group.get(offsets.group, {})
            for each in offsets.commits:
                if (hold := holds.get(each.partition)) and hold.offsets is offsets:
                    del holds[each.partition]
            if not holds:
                by_group.pop(offsets.group, None)
        self._reply_to_withheld()

    def write_committed(self) -> None:
        """Write what `store` has queued. Call it after each event that follows the replay."""
        while self._unwritten:
            all_offsets, done = self._unwritten.popleft()
            for offsets in all_offsets:
                self._write(offsets)
            self._log.when_durable(done)

    def _require_groups(self) -> None:
        if self._log.state is not LoadState.LOADED:
            raise Unavailable(f"The coordinator is waiting for the topic {self._log.topic}.")

    def _write(self, offsets: PendingOffsets) -> None:
        _store_classic(self._context, offsets.group, _classic_offsets(offsets), offsets.revision)
        group = self._context.state.groups.get(offsets.group)
        for each in offsets.commits:
            if each.ownership_number and group and (old := group.partitions.get(each.partition)):
                abandoned = old.abandoned and not each.recovered
                new = replace(old, committed=each.committed, abandoned=abandoned)
                self._context.write_partition(group, each.partition, new, offsets.revision)

    def _reply_to_withheld(self) -> None:
        context = self._context
        waiting, context.pending.waiting = context.pending.waiting, {}
        for name, key in waiting:
            if session := context.sessions.get((name, key)):
                ownership.reply_to_poll(context, context.state.groups[name], session)


def _classic_offsets(offsets: PendingOffsets) -> Offsets:
    return tuple(
        (each.partition, each.committed) for each in offsets.commits if not each.ownership_number
    )


def require_ownership(context: GroupContext, offsets: GroupOffsets) -> None:
    """A former owner's results would repeat those of the present one (KIP-447)."""
    group, session = native_group.identify(context, offsets.sender)
    for each in offsets.commits:
        if not _is_owner(context, group, session.member_key, each):
            name = context.view.name_of(each.partition)
            raise PartitionsLost(f"The consumer no longer holds {name} as it did when it read it.")
