"""The groups' side of a transaction: check its offsets, hold them, store them, let them go."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from mq.coordinator.groups import commits, limits, native_group, ownership, pending
from mq.coordinator.groups import offsets as classic
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.pending import HeldOffset, PendingOffsets
from mq.coordinator.internal_topics import StateLog
from mq.protocol.classic_groups import ClassicMemberIdentity, Offsets
from mq.protocol.errors import Fenced, InstanceFenced, PartitionsLost, Unavailable
from mq.protocol.transactions import GroupOffsets

Stored = Callable[[], None]


class TransactionalOffsets:
    def __init__(self, context: GroupContext, log: StateLog) -> None:
        self._context = context
        self._log = log
        self._unwritten: deque[tuple[tuple[PendingOffsets, ...], Stored]] = deque()
        self._written: deque[tuple[int, Stored]] = deque()

    def check(self, transactional_id: str, offsets: GroupOffsets) -> None:
        """Raise `PartitionsLost` or `Fenced` if they may not be committed, or else why not yet."""
        context, log = self._context, self._log
        if log.exists:
            self._require_groups()
        require_ownership(context, offsets)
        if group := context.state.groups.get(offsets.sender.group):
            added_bytes = sum(len(each.bookmark.metadata.encode()) for each in offsets.commits)
            limits.make_room_for_metadata(context, group, added_bytes)
        partitions = [each.partition for each in offsets.commits]
        pending.refuse_change(context.pending, offsets.sender.group, partitions, transactional_id)

    def check_classic(
        self, by: str, sender: ClassicMemberIdentity, offsets: PendingOffsets
    ) -> None:
        """Raise unless the transactional id may stage these. Its commit checks nothing more."""
        context = self._context
        self._require_groups()
        try:
            classic.check_committer(context, sender, transactional=True)
        except Fenced as error:
            raise InstanceFenced(str(error)) from None
        classic.check_offsets(context, offsets.group, _classic_offsets(offsets))
        partitions = [each.partition for each in offsets.commits]
        pending.refuse_change(context.pending, offsets.group, partitions, by)

    def hold(self, transactional_id: str, all_offsets: tuple[PendingOffsets, ...]) -> None:
        for offsets in all_offsets:
            for each in offsets.commits:
                holds = self._context.pending.by_group.setdefault(offsets.group, {})
                holds[each.partition] = HeldOffset(transactional_id, each.grant, offsets)

    def all_are_held(self) -> None:
        """The replay of `__transactions` is over."""
        self._context.pending.is_known = True
        self._wake()

    def store(self, offsets: tuple[PendingOffsets, ...], stored: Stored) -> None:
        """Write held offsets, whoever owns them by now, and call back once they are durable."""
        self._unwritten.append((offsets, stored))

    def release(self, all_offsets: tuple[PendingOffsets, ...]) -> None:
        """Call once no coordinator will store them again."""
        by_group = self._context.pending.by_group
        for offsets in all_offsets:
            holds = by_group.get(offsets.group, {})
            for each in offsets.commits:
                if (hold := holds.get(each.partition)) and hold.offsets is offsets:
                    del holds[each.partition]
            if not holds:
                by_group.pop(offsets.group, None)
        self._wake()

    def advance(self) -> None:
        """Call after every event, once the groups are replayed."""
        while self._unwritten:
            all_offsets, stored = self._unwritten.popleft()
            for offsets in all_offsets:
                self._write(offsets)
            self._written.append((self._log.appended, stored))
        while self._written and self._written[0][0] <= self._log.durable:
            self._written.popleft()[1]()

    def _require_groups(self) -> None:
        if self._log.failure or not self._log.loaded:
            raise Unavailable(f"The coordinator is waiting for the topic {self._log.topic}.")

    def _write(self, offsets: PendingOffsets) -> None:
        classic.store(self._context, offsets.group, _classic_offsets(offsets), offsets.revision)
        group = self._context.state.groups.get(offsets.group)
        for each in offsets.commits:
            if each.grant and group and (old := group.partitions.get(each.partition)):
                abandoned = old.abandoned and not each.recovered
                new = replace(old, committed=each.bookmark, abandoned=abandoned)
                self._context.write_partition(group, each.partition, new, offsets.revision)

    def _wake(self) -> None:
        context = self._context
        waiting, context.pending.waiting = context.pending.waiting, {}
        for name, member_key in waiting:
            if session := context.sessions.get((name, member_key)):
                ownership.reply_to_poll(context, context.state.groups[name], session)


def _classic_offsets(offsets: PendingOffsets) -> Offsets:
    return tuple((each.partition, each.bookmark) for each in offsets.commits if not each.grant)


def require_ownership(context: GroupContext, offsets: GroupOffsets) -> None:
    """A former owner's results would repeat those of the present one (KIP-447)."""
    group, session = native_group.identify(context, offsets.sender)
    for each in offsets.commits:
        if not commits.is_owner(context, group, session.member_key, each):
            name = context.view.name_of(each.partition)
            raise PartitionsLost(f"The consumer no longer holds {name} as it did when it read it.")
