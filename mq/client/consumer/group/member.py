"""The partitions that a consumer holds for its group.

Two sides work here. The caller's side takes partitions on and lets them go, in `next_change`, and
so only between records. The background, in `advance`, commits what is done, notices a caller that
is stuck or has stalled, and shuts the hand when the caller's side has something to do.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from functools import partial

from mq.client.consumer.core import RebalanceEvent
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.committer import Committer
from mq.client.consumer.group.key_order import GroupProgress
from mq.client.consumer.group.membership import GroupMembership, Reason
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.group.poll_timer import PollTimer
from mq.client.consumer.group.settings import GroupSettings
from mq.client.consumer.reader import TopicPartition
from mq.client.consumer.selection import TopicSubscription
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, PartitionsLost
from mq.protocol.groups import MAX_STUCK_RECORDS, PartitionOwnership, StuckRecord
from mq.protocol.metadata import PartitionId

_LEAST_COMMIT_INTERVAL = 0.01
_FORWARDS_CHECK_SECONDS = 0.05


class GroupMember:
    """One membership and all that it holds. It is of no use once it has been `lost`."""

    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        hand: UnfinishedRecords,
        watch: PollTimer,
        settings: GroupSettings,
        selection: TopicSubscription,
        may_replace: bool,
    ) -> None:
        self.membership = GroupMembership(session, settings, selection, may_replace)
        self.selection = selection
        self.committer = Committer(session, self.membership)
        self.holdings: dict[PartitionId, OwnedPartition] = {}
        self.has_adopted = False
        self._session = session
        self._fetcher = fetcher
        self._parents = GroupProgress(session, self, hand, settings.commit)
        fetcher.key_order.progress = self._parents
        self._hand = hand
        self._watch = watch
        self._settings = settings
        self._resignation: Error | None = None
        self._is_departing = self._has_told_loss = False
        self._unstarted: list[OwnedPartition] = []
        self._lacks_metadata = False
        self._seen = self._news()
        self._release_ticket = 0
        self._last_ticket: int | None = None
        self._forwards_at = -math.inf
        self._commit_at = session.now + settings.commit_interval

    @property
    def lost(self) -> Error | None:
        """Why the member owns nothing any more."""
        return self._resignation or self.membership.ended

    @property
    def has_news(self) -> bool:
        """Whether `next_change` has something to do."""
        return self._seen != self._news()

    @property
    def is_proven(self) -> bool:
        """Whether it is certain that nobody else has been given its partitions."""
        return self.lost is None and self._session.now < self.membership.proven_until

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
        if self.holdings:
            outage_at = max(outage_at, membership.proven_until)
        if not self.committer.is_clear:
            outage_at = min(outage_at, self.committer.blocked_since + timeout)
        return outage_at

    @property
    def must_release(self) -> bool:
        return self.has_news and not self.holdings.keys() <= self.membership.grants.keys()

    def next_change(self) -> RebalanceEvent | None:
        """Act on the latest assignment, up to the next point where the caller must be told."""
        self._release([h for h in self.holdings.values() if h.state == "revoked"])
        grants = self.membership.grants
        if change := _revoke(h for key, h in self.holdings.items() if key not in grants):
            return change
        assigned = self._adopt(grants.values())
        self.has_adopted |= self.membership.assignment is not None and not self._lacks_metadata
        self._seen = self._news()
        return (
            RebalanceEvent("assigned", {holding.name for holding in assigned}) if assigned else None
        )

    def revoke_all(self) -> RebalanceEvent | None:
        return _revoke(holding for holding in self.holdings.values() if holding.state == "read")

    def drop_all(self) -> RebalanceEvent | None:
        """Forget the partitions of a member that is lost."""
        names = {holding.name for holding in self.holdings.values()}
        for holding in list(self.holdings.values()):
            self._drop(holding)
        return RebalanceEvent("lost", names) if names else None

    def positions(self) -> dict[OwnedPartition, int]:
        """Each partition's first record that is not done, where that is known."""
        located = (h for h in self.holdings.values() if h.stream.offset is not None)
        return {holding: self._hand.first_undone(holding.stream) for holding in located}

    def find(self, offsets: Mapping[TopicPartition, int]) -> dict[OwnedPartition, int]:
        by_name = {holding.name: holding for holding in self.holdings.values()}
        if missing := sorted(offsets.keys() - by_name.keys()):
            raise PartitionsLost(
                f"This consumer does not own {missing[:10]}, so nothing was committed. "
                "assignment() tells what it owns."
            )
        return {by_name[name]: offset for name, offset in offsets.items()}

    def commit_asked(self, offsets: Mapping[OwnedPartition, int], barrier: bool) -> None:
        """Commit for the user. In doubt even old news is sent, for the coordinator to judge."""
        commit = self.committer.update if self.is_proven else self.committer.store
        for holding, done in self._committable(offsets).items():
            holding.done = done
        for holding, offset in offsets.items():
            commit(holding, offset, barrier=barrier)

    def commit_done(self, *holdings: OwnedPartition, barrier: bool = False) -> None:
        """With commit="after", commit what is done. An offset that the user set stays till then."""
        for holding, done in self._committable(holdings).items():
            if holding.stream.backlog and self._hand.has_handed_out(holding.stream, 0):
                holding.stream.fix_start()
            if holding.offset is not None:
                offset = holding.offset if done == holding.done else done
                holding.done = done
                self.committer.update(holding, offset, barrier=barrier)

    def store_starts(self) -> None:
        """Else a successor's "latest" would lie beyond records that were meant for the group."""
        for holding in self._unstarted:
            if holding.offset is None and holding.stream.offset is not None:
                holding.done = holding.stream.position
                self.committer.store(holding, holding.done, barrier=True)
        self._unstarted = [holding for holding in self._unstarted if holding.offset is None]

    def _fix_starts(self) -> None:
        """Whatever expires before the group comes back is lost, also where it had read nothing."""
        for holding in self.holdings.values():
            if holding.stream.backlog and holding.offset is not None:
                holding.stream.fix_start()
                self.committer.update(holding, holding.offset)

    def depart(self, reason: Reason, *, fixes_starts: bool = False) -> Operation[None]:
        """Commit for the last time, then leave."""
        if not self._is_departing:
            self._is_departing = True
            self._parents.close()
            self._hand.shut()
            self._commit_last(self.holdings.values())
            self._last_ticket = self.committer.ticket
            if fixes_starts:
                self._fix_starts()
        committer = self.committer
        while self.membership.ended is None and not committer.has_answered(committer.ticket):
            yield math.inf
        self.membership.leave(reason)

    def resign(self, reason: Reason, why: PartitionsLost) -> None:
        """Count as lost from now on, and leave in the background."""
        self._resignation = self._resignation or why
        self._hand.shut()
        self._session.spawn(self.depart(reason))

    def has_stored_all(self) -> bool:
        """Whether every offset is. What a departure adds to their metadata does not count."""
        ticket = self.committer.ticket if self._last_ticket is None else self._last_ticket
        return self.committer.has_answered(ticket)

    def advance(self) -> float:
        now, membership = self._session.now, self.membership
        if self.has_news or not self.is_proven:
            self._hand.shut()
        if isinstance(self.lost, PartitionsLost) and not self._has_told_loss:
            self._has_told_loss = True
            self._session.log(logging.WARNING, "%s", self.lost)
        if membership.ended or self._is_departing:
            self._hand.forwards.end()  # No further commit comes that a send could hold back.
        if self.lost or self._is_departing:
            return math.inf
        look_at = self._watch.advance()
        if self._watch.has_stalled:
            self._give_up()
            return math.inf
        if self._unstarted:
            self.store_starts()
        if self._lacks_metadata:
            self._session.metadata.request_update()
        if now >= self._commit_at:
            self._commit_at = now + max(self._settings.commit_interval, _LEAST_COMMIT_INTERVAL)
            if self._settings.commit == "after":
                self.commit_done(*self.holdings.values())
        membership.report(self._released(), self._stuck())
        lapse_at = membership.proven_until if self.is_proven else math.inf
        return min(look_at, lapse_at, self._commit_at, self._check_forwards())

    def _committable(self, holdings: Iterable[OwnedPartition]) -> dict[OwnedPartition, int]:
        """Each one's first record that is not done, or whose sends are not acknowledged."""
        hand = self._hand
        done = {h: hand.first_undone(h.stream) for h in holdings if h.stream.offset is not None}
        floors = hand.forwards.floors()
        return {h: min(offset, floors.get(h.stream, offset)) for h, offset in done.items()}

    def _check_forwards(self) -> float:
        """They end in other sessions, so this one has to look."""
        forwards, now = self._hand.forwards, self._session.now
        if not forwards.has_holds:
            return math.inf
        if now >= self._forwards_at:
            self._forwards_at = now + _FORWARDS_CHECK_SECONDS
            if forwards.failures():
                self._hand.shut()
        return self._forwards_at

    def _news(self) -> tuple[int, int]:
        assignment = self.membership.assignment
        metadata_version = self._session.metadata.version if self._lacks_metadata else 0
        return assignment.version if assignment else 0, metadata_version

    def _adopt(self, grants: Iterable[PartitionOwnership]) -> list[OwnedPartition]:
        self._lacks_metadata = False
        assigned = []
        for grant in grants:
            held = self.holdings.get(grant.partition)
            if held is None and (holding := self._take_on(grant)):
                assigned.append(holding)
            elif held is not None and held.grant.number != grant.number:
                self._drop(held)
                if holding := self._take_on(grant):
                    self._fetcher.set_paused(holding.stream, held.stream.paused)
        return assigned

    def _take_on(self, grant: PartitionOwnership) -> OwnedPartition | None:
        metadata, assignment = self._session.metadata, self.membership.assignment
        assert assignment is not None
        topic_id, number = grant.partition
        topic = metadata.topics.get(assignment.topic_names[topic_id])
        if topic is None or topic.id != topic_id or number >= len(topic.partitions):
            self._lacks_metadata = True
            return None
        fresh = (
            self.selection.beginning_of(topic.name) if grant.added_later else self._settings.start
        )
        start = grant.committed.offset if grant.committed else fresh
        stream = self._fetcher.assign(topic, number, start)
        holding = self.holdings[grant.partition] = OwnedPartition(grant, stream)
        stream.on_late_start = partial(self._move_start, holding)
        if grant.committed:
            stream.last_epoch = grant.committed.leader_epoch
        else:
            self._unstarted.append(holding)
        return holding

    def _move_start(self, holding: OwnedPartition, former: int) -> None:
        if holding.offset == former and not (self.lost or self._is_departing):
            holding.done = holding.stream.position
            self.committer.store(holding, holding.done)

    def _release(self, holdings: list[OwnedPartition]) -> None:
        if holdings:
            self._commit_last(holdings)
            self._release_ticket = self.committer.ticket
        for holding in holdings:
            self._drop(holding)

    def _commit_last(self, holdings: Iterable[OwnedPartition]) -> None:
        if self._settings.commit == "after":
            self.commit_done(*holdings)
        elif self._settings.commit == "before":
            # What was committed ahead and never handed out is left for the next owner.
            for holding in holdings:
                if holding.stream.offset is not None:
                    self.committer.update(holding, holding.stream.position)

    def _drop(self, holding: OwnedPartition) -> None:
        holding.state = "released"
        del self.holdings[holding.grant.partition]
        if holding.offset is None:
            self._unstarted.remove(holding)
        self._hand.forget(holding.stream, holding.offset)
        self._parents.forget(holding)
        self._fetcher.unassign(holding.stream)

    def _released(self) -> int:
        membership = self.membership
        if membership.assignment is None or membership.released == membership.assignment.version:
            return membership.released
        is_clean = self.holdings.keys() <= membership.grants.keys()
        if is_clean and self.committer.has_answered(self._release_ticket):
            return membership.assignment.version
        return membership.released

    def _stuck(self) -> tuple[StuckRecord, ...]:
        if not self._watch.is_stuck:
            return ()
        return tuple(
            StuckRecord(stream.partition, self.holdings[stream.partition].grant.number, offset)
            for stream, offset in self._hand.undone()[:MAX_STUCK_RECORDS]
        )

    def _give_up(self) -> None:
        stall = PartitionsLost(
            f"This consumer was removed from group {self._settings.group!r}, because it asked for "
            f"no records within its max_poll_interval of {self._settings.max_poll_interval:g} s. "
            "Handle records sooner, take fewer at a time, or raise max_poll_interval."
        )
        self.resign("stalled", stall)


def _revoke(holdings: Iterable[OwnedPartition]) -> RebalanceEvent | None:
    names = set()
    for holding in holdings:
        holding.state = "revoked"
        names.add(holding.name)
    return RebalanceEvent("revoked", names) if names else None
