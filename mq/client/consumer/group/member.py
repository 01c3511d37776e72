"""A group's member: the partitions that it owns, and their commits.

A poll calls `next_event`, which adds and releases partitions, so that happens only between records.
The session calls `advance` (`checks.pyx`) in the background. That commits what is done, notices a
user who is stuck or has stalled, and suspends the cursors when a poll is needed.

`MemberState` (`membership.py`) and `OwnershipState` (`owned_partition.py`) show the transitions.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from functools import partial

from mq.client.consumer.core import RebalanceEvent
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.checks import MemberChecks, PollTimer
from mq.client.consumer.group.committer import Committer
from mq.client.consumer.group.key_order import GroupProgress
from mq.client.consumer.group.membership import DEPARTING, GroupMembership, GroupSettings, Reason
from mq.client.consumer.group.owned_partition import OwnedPartition, OwnershipState
from mq.client.consumer.group.poison import PoisonSearch
from mq.client.consumer.partition import TopicPartition
from mq.client.consumer.subscription import TopicSubscription
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import PartitionsLost
from mq.protocol.groups import MAX_STUCK_RECORDS, PartitionOwnership, StuckRecord


class GroupMember(MemberChecks):
    """One membership and all that it owns. It is of no use once it has been `lost`."""

    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        poll_timer: PollTimer,
        settings: GroupSettings,
        subscription: TopicSubscription,
        may_replace: bool,
    ) -> None:
        membership = GroupMembership(session, settings, subscription, may_replace)
        super().__init__(session, settings, membership, Committer(session, membership), poll_timer)
        self.subscription = subscription
        self.poison_search = PoisonSearch(session, self.commit_done)
        self.has_assignment = False
        self._fetcher = fetcher
        self._progress = GroupProgress(session, self, self._unfinished, settings.commit)
        fetcher.key_order.progress = self._progress
        self._release_ticket = 0
        self._last_ticket: int | None = None
        """That of the last commit, once `depart` has queued it."""

    @property
    def is_complete(self) -> bool:
        """Whether it has all the partitions that are meant for it."""
        assignment = self.membership.assignment
        return bool(assignment and not (assignment.awaited or self._lacks_metadata))

    @property
    def must_release(self) -> bool:
        return not self.owned.keys() <= self.membership.ownerships.keys()

    def next_event(self) -> RebalanceEvent | None:
        """Act on the latest assignment, up to the next callback that must run."""
        self._release([o for o in self.owned.values() if o.state is OwnershipState.REVOKED])
        ownerships = self.membership.ownerships
        if event := _revoke(o for key, o in self.owned.items() if key not in ownerships):
            return event
        if not self.is_session_valid:
            return None  # After a pause these partitions may be another member's already.
        assigned = self._apply_assignment(ownerships.values())
        self.has_assignment |= self.membership.assignment is not None and not self._lacks_metadata
        self._note_update()
        return RebalanceEvent("assigned", {owned.name for owned in assigned}) if assigned else None

    def revoke_all(self) -> RebalanceEvent | None:
        return _revoke(o for o in self.owned.values() if o.state is OwnershipState.READING)

    def drop_all(self) -> RebalanceEvent | None:
        """Forget the partitions of a member that is lost."""
        names = {owned.name for owned in self.owned.values()}
        for owned in list(self.owned.values()):
            self._drop(owned)
        return RebalanceEvent("lost", names) if names else None

    def positions(self, only: Iterable[OwnedPartition] | None = None) -> dict[OwnedPartition, int]:
        """Each partition's first record that is not done, where that is known."""
        chosen = self.owned.values() if only is None else only
        located = (o for o in chosen if o.partition.offset is not None)
        return {owned: self._unfinished.first_unfinished(owned.partition) for owned in located}

    def find(self, offsets: Mapping[TopicPartition, int]) -> dict[OwnedPartition, int]:
        by_name = {owned.name: owned for owned in self.owned.values()}
        if missing := sorted(offsets.keys() - by_name.keys()):
            raise PartitionsLost(
                f"This consumer does not own {missing[:10]}, so nothing was committed. "
                "assignment() tells what it owns."
            )
        return {by_name[name]: offset for name, offset in offsets.items()}

    def commit_explicit(self, offsets: Mapping[OwnedPartition, int], barrier: bool) -> None:
        """Commit for the user. If the session may have expired, even unchanged offsets are sent."""
        commit = self.committer.update if self.is_session_valid else self.committer.store
        for owned, done in self._committable(offsets).items():
            owned.done = done
        for owned, offset in offsets.items():
            commit(owned, offset, barrier=barrier)

    def commit_done(self, *owned_partitions: OwnedPartition, barrier: bool = False) -> None:
        """With commit="after", commit what is done. An offset that the user set stays till then."""
        for owned, done in self._committable(owned_partitions).items():
            if owned.partition.backlog and self._unfinished.has_returned(owned.partition, 0):
                owned.partition.fix_start()
            if owned.offset is not None:
                offset = owned.offset if done == owned.done else done
                owned.done = done
                self.committer.update(owned, offset, barrier=barrier)

    def store_starts(self) -> None:
        """Commit where new partitions start, or a later owner's "latest" would skip records."""
        for owned in self._unstarted:
            if owned.offset is None and owned.partition.offset is not None:
                owned.done = owned.partition.position
                self.committer.store(owned, owned.done, barrier=True)
        self._unstarted = [owned for owned in self._unstarted if owned.offset is None]

    def _fix_starts(self) -> None:
        """Whatever expires before the group comes back is lost, also where it had read nothing."""
        for owned in self.owned.values():
            if owned.partition.backlog and owned.offset is not None:
                owned.partition.fix_start()
                self.committer.update(owned, owned.offset)

    def depart(self, reason: Reason, *, fixes_starts: bool = False) -> Operation[None]:
        """Commit for the last time, then leave."""
        if self._last_ticket is None:
            self.membership.prepare_leaving()
            self._progress.close()
            self._unfinished.suspend()
            self._commit_last(self.owned.values())
            self._last_ticket = self.committer.ticket
            if fixes_starts:
                self._fix_starts()
        committer = self.committer
        while self.membership.ended is None and not committer.has_acknowledged(committer.ticket):
            yield math.inf
        self.membership.leave(reason)

    def resign(self, reason: Reason, why: PartitionsLost) -> None:
        """Count as lost from now on, and leave in the background."""
        self._resignation = self._resignation or why
        self._unfinished.suspend()
        self._session.spawn(self.depart(reason))

    def has_stored_all(self) -> bool:
        """Whether every offset is committed. What `_fix_starts` adds does not count."""
        ticket = self.committer.ticket if self._last_ticket is None else self._last_ticket
        return self.committer.has_acknowledged(ticket)

    def _committable(self, owned_partitions: Iterable[OwnedPartition]) -> dict[OwnedPartition, int]:
        """Each one's first record that is not done, or whose sends are not acknowledged."""
        done = self.positions(owned_partitions)
        floors = self._unfinished.sends.floors()
        return {o: min(offset, floors.get(o.partition, offset)) for o, offset in done.items()}

    def _apply_assignment(self, ownerships: Iterable[PartitionOwnership]) -> list[OwnedPartition]:
        self._lacks_metadata = False
        assigned = []
        for ownership in ownerships:
            held = self.owned.get(ownership.partition)
            if held is None and (owned := self._add_partition(ownership)):
                assigned.append(owned)
            elif held is not None and held.ownership.number != ownership.number:
                self._drop(held)
                if owned := self._add_partition(ownership):
                    self._fetcher.set_paused(owned.partition, held.partition.paused)
        return assigned

    def _add_partition(self, ownership: PartitionOwnership) -> OwnedPartition | None:
        metadata, assignment = self._session.metadata, self.membership.assignment
        assert assignment is not None
        topic_id, number = ownership.partition
        topic = metadata.topics.get(assignment.topic_names[topic_id])
        if topic is None or topic.id != topic_id or number >= len(topic.partitions):
            self._lacks_metadata = True
            return None
        start = self._settings.start
        if ownership.committed:
            start = ownership.committed.offset
        elif ownership.added_later:
            start = self.subscription.beginning_of(topic.name)
        partition = self._fetcher.assign(topic, number, start)
        owned = self.owned[ownership.partition] = OwnedPartition(ownership, partition)
        partition.on_late_start = partial(self._move_start, owned)
        if ownership.committed:
            partition.last_epoch = ownership.committed.leader_epoch
        else:
            self._unstarted.append(owned)
        return owned

    def _move_start(self, owned: OwnedPartition, former: int) -> None:
        if owned.offset == former and not (self.lost or self.membership.state in DEPARTING):
            owned.done = owned.partition.position
            self.committer.store(owned, owned.done)

    def _release(self, owned_partitions: list[OwnedPartition]) -> None:
        if owned_partitions:
            self._commit_last(owned_partitions)
            self._release_ticket = self.committer.ticket
        for owned in owned_partitions:
            self._drop(owned)

    def _commit_last(self, owned_partitions: Iterable[OwnedPartition]) -> None:
        if self._settings.commit == "after":
            self.commit_done(*owned_partitions)
        elif self._settings.commit == "before":
            # What was committed ahead and never returned is left for the next owner.
            for owned in owned_partitions:
                if owned.partition.offset is not None:
                    self.committer.update(owned, owned.partition.position)

    def _drop(self, owned: OwnedPartition) -> None:
        owned.state = OwnershipState.RELEASED
        del self.owned[owned.ownership.partition]
        if owned.offset is None:
            self._unstarted.remove(owned)
        self._unfinished.forget(owned.partition, owned.offset)
        self._progress.forget(owned)
        self._fetcher.unassign(owned.partition)

    def _has_released(self) -> bool:
        """Whether the latest assignment's revoked partitions are all dropped and committed."""
        return not self.must_release and self.committer.has_acknowledged(self._release_ticket)

    def _log_loss(self) -> bool:
        if is_loss := isinstance(self.lost, PartitionsLost):
            self._session.log(logging.WARNING, "%s", self.lost)
        return is_loss

    def _stuck(self) -> tuple[StuckRecord, ...]:
        return tuple(
            StuckRecord(partition.id, self.owned[partition.id].ownership.number, offset)
            for partition, offset in self._unfinished.first_offsets()[:MAX_STUCK_RECORDS]
        )

    def _give_up(self) -> None:
        stall = PartitionsLost(
            f"This consumer was removed from group {self._settings.group!r}, because it asked for "
            f"no records within its max_poll_interval of {self._settings.max_poll_interval:g} s. "
            "Handle records sooner, take fewer at a time, or raise max_poll_interval."
        )
        self.resign("stalled", stall)


def _revoke(owned_partitions: Iterable[OwnedPartition]) -> RebalanceEvent | None:
    names = set()
    for owned in owned_partitions:
        owned.state = OwnershipState.REVOKED
        names.add(owned.name)
    return RebalanceEvent("revoked", names) if names else None
