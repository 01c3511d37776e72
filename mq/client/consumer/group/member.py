"""A group's member: the partitions that it owns, and their commits.

A poll calls `next_event`, which adds and releases partitions, so that happens only between records.
The session calls `advance` in the background. That commits what is done, notices a user who is
stuck or has stalled, and suspends the cursors when a poll is needed.

`MemberState` (`membership.py`) and `OwnershipState` (`owned_partition.py`) show the transitions.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from mq.client.consumer.core import RebalanceEvent
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.committer import Committer
from mq.client.consumer.group.key_order import GroupProgress
from mq.client.consumer.group.membership import GroupMembership, GroupSettings, MemberState, Reason
from mq.client.consumer.group.owned_partition import OwnedPartition, OwnershipState
from mq.client.consumer.group.poison import PoisonSearch
from mq.client.consumer.partition import TopicPartition
from mq.client.consumer.subscription import TopicSubscription
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, PartitionsLost
from mq.protocol.groups import MAX_STUCK_RECORDS, PartitionOwnership, StuckRecord
from mq.protocol.metadata import PartitionId

_LEAST_COMMIT_INTERVAL = 0.01
_SENDS_CHECK_SECONDS = 0.05
_STUCK_SECONDS = 1.0
_POLL_CHECK_SECONDS = 0.25
_DEPARTING = MemberState.PREPARE_LEAVING, MemberState.LEAVING, MemberState.ENDED


class PollTimer:
    """Tells whether the user is stuck on a record, or has not polled for `max_poll_interval`."""

    def __init__(
        self, session: Session, unfinished: UnfinishedRecords, max_poll_interval: float
    ) -> None:
        self.is_stuck = False
        """The same record has been unfinished for a while, or has failed."""

        self.has_stalled = False
        self._session = session
        self._unfinished = unfinished
        self._max_poll_interval = max_poll_interval
        self._waits = 0
        self._progress = unfinished.progress
        self._moved_at = self._present_at = session.now

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """While the user waits for the consumer, it cannot stall."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._present_at = self._session.now

    def moved(self) -> None:
        self.is_stuck = False
        self._moved_at, self._progress = self._session.now, self._unfinished.progress

    def failed(self) -> None:
        self.moved()
        self.is_stuck = True

    def advance(self) -> float:
        now = self._session.now
        if self._progress != self._unfinished.progress:
            self.moved()
        if self._waits:
            self.has_stalled = False
            return math.inf
        self.is_stuck = self.is_stuck or now >= self._moved_at + _STUCK_SECONDS
        stall_at = max(self._moved_at, self._present_at) + self._max_poll_interval
        self.has_stalled = now >= stall_at
        return min(stall_at, now + min(_POLL_CHECK_SECONDS, self._max_poll_interval / 4))


class GroupMember:
    """One membership and all that it owns. It is of no use once it has been `lost`."""

    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        unfinished: UnfinishedRecords,
        poll_timer: PollTimer,
        settings: GroupSettings,
        subscription: TopicSubscription,
        may_replace: bool,
    ) -> None:
        self.membership = GroupMembership(session, settings, subscription, may_replace)
        self.subscription = subscription
        self.committer = Committer(session, self.membership)
        self.owned: dict[PartitionId, OwnedPartition] = {}
        self.poison_search = PoisonSearch(session, self.commit_done)
        self.has_assignment = False
        self._session = session
        self._fetcher = fetcher
        self._progress = GroupProgress(session, self, unfinished, settings.commit)
        fetcher.key_order.progress = self._progress
        self._unfinished = unfinished
        self._poll_timer = poll_timer
        self._settings = settings
        self._resignation: Error | None = None
        self._has_logged_loss = False
        self._unstarted: list[OwnedPartition] = []
        self._lacks_metadata = False
        self._seen = self._versions()
        self._release_ticket = 0
        self._last_ticket: int | None = None
        """That of the last commit, once `depart` has queued it."""

        self._check_sends_at = -math.inf
        self._commit_at = session.now + settings.commit_interval

    @property
    def lost(self) -> Error | None:
        """Why the member owns nothing any more."""
        return self._resignation or self.membership.ended

    @property
    def has_update(self) -> bool:
        """Whether `next_event` has something to do."""
        return self._seen != self._versions()

    @property
    def is_session_valid(self) -> bool:
        """Whether it is certain that nobody else has been given its partitions."""
        return self.lost is None and self._session.now < self.membership.session_valid_until

    @property
    def is_complete(self) -> bool:
        """Whether it has all the partitions that are meant for it."""
        assignment = self.membership.assignment
        return bool(assignment and not (assignment.awaited or self._lacks_metadata))

    @property
    def outage_at(self) -> float:
        """When the coordinator will have held the caller up for the timeout, if nothing changes."""
        membership, timeout = self.membership, self._session.timeout
        outage_at = membership.silent_since + timeout
        if self.owned:
            outage_at = max(outage_at, membership.session_valid_until)
        if not self.committer.is_clear:
            outage_at = min(outage_at, self.committer.blocked_since + timeout)
        return outage_at

    @property
    def must_release(self) -> bool:
        return self.has_update and not self.owned.keys() <= self.membership.ownerships.keys()

    def next_event(self) -> RebalanceEvent | None:
        """Act on the latest assignment, up to the next callback that must run."""
        self._release([o for o in self.owned.values() if o.state is OwnershipState.REVOKED])
        ownerships = self.membership.ownerships
        if event := _revoke(o for key, o in self.owned.items() if key not in ownerships):
            return event
        assigned = self._apply_assignment(ownerships.values())
        self.has_assignment |= self.membership.assignment is not None and not self._lacks_metadata
        self._seen = self._versions()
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

    def advance(self) -> float:
        now, membership = self._session.now, self.membership
        if self.has_update or not self.is_session_valid:
            self._unfinished.suspend()
        if isinstance(self.lost, PartitionsLost) and not self._has_logged_loss:
            self._has_logged_loss = True
            self._session.log(logging.WARNING, "%s", self.lost)
        if membership.state in _DEPARTING:
            self._unfinished.sends.end()  # No further commit comes that a send could hold back.
            return math.inf
        if self._resignation:
            return math.inf
        check_at = self._poll_timer.advance()
        if self._poll_timer.has_stalled:
            self._give_up()
            return math.inf
        if self._unstarted:
            self.store_starts()
        if self._lacks_metadata:
            self._session.metadata.request_update()
        if now >= self._commit_at:
            self._commit_at = now + max(self._settings.commit_interval, _LEAST_COMMIT_INTERVAL)
            if self._settings.commit == "after":
                self.commit_done(*self.owned.values())
        membership.report(self._released(), self._stuck())
        lapse_at = membership.session_valid_until if self.is_session_valid else math.inf
        return min(check_at, lapse_at, self._commit_at, self._check_sends())

    def _committable(self, owned_partitions: Iterable[OwnedPartition]) -> dict[OwnedPartition, int]:
        """Each one's first record that is not done, or whose sends are not acknowledged."""
        done = self.positions(owned_partitions)
        floors = self._unfinished.sends.floors()
        return {o: min(offset, floors.get(o.partition, offset)) for o, offset in done.items()}

    def _check_sends(self) -> float:
        """Sends finish in a producer's session, which does not wake this one. So it polls them."""
        sends, now = self._unfinished.sends, self._session.now
        if not sends.has_holds:
            return math.inf
        if now >= self._check_sends_at:
            self._check_sends_at = now + _SENDS_CHECK_SECONDS
            if sends.failures():
                self._unfinished.suspend()
        return self._check_sends_at

    def _versions(self) -> tuple[int, int]:
        assignment = self.membership.assignment
        metadata_version = self._session.metadata.version if self._lacks_metadata else 0
        return assignment.version if assignment else 0, metadata_version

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
        if owned.offset == former and not (self.lost or self.membership.state in _DEPARTING):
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

    def _released(self) -> int:
        """The latest assignment whose revoked partitions are all dropped and committed."""
        membership = self.membership
        if membership.assignment is None or membership.released == membership.assignment.version:
            return membership.released
        is_clean = self.owned.keys() <= membership.ownerships.keys()
        if is_clean and self.committer.has_acknowledged(self._release_ticket):
            return membership.assignment.version
        return membership.released

    def _stuck(self) -> tuple[StuckRecord, ...]:
        if not self._poll_timer.is_stuck:
            return ()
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
