"""The core of a consumer in a group: commits, retries and closing. `poller.pyx` has its polls."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

from mq.client.consumer.buffer import POLL_BYTES
from mq.client.consumer.core import ConsumerCore, RebalanceEvent, RetryWait
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.membership import GroupSettings
from mq.client.consumer.group.owned_partition import OwnedPartition, OwnershipState
from mq.client.consumer.group.poller import SENDS_CHECK_SECONDS, GroupPoller
from mq.client.consumer.group.transactions import TransactionalOffsets
from mq.client.consumer.partition import Start, TopicPartition
from mq.client.consumer.subscription import TopicSubscription
from mq.client.consumer.unfinished import NO_LIMIT
from mq.client.net import calls
from mq.client.net.offsets import topic_offsets
from mq.client.producer.failures import copy_error
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.errors import (
    DeliveryError,
    Error,
    Fenced,
    InvalidConfig,
    PartitionsLost,
    TimedOut,
    Unavailable,
)
from mq.protocol.groups import CommittedOffset, DescribeGroup, ProgressInfo
from mq.protocol.metadata import PartitionId
from mq.records import Record

_LEAST_CLOSE_SECONDS = 1.0
_SENDS_GRACE_SECONDS = 0.5
"""A thread that waits for a failed send of its own has this long to read the error."""

_DEAD_MEMBER_CHECK_SECONDS = 0.25
_EXPIRY_SECONDS = 1.0
"""How late the coordinator may notice that a session has run out, and say so."""


class GroupConsumerCore(GroupPoller, ConsumerCore):
    """It joins on first use, and again at the next poll after it has been removed.

    The caller's duties are those of `ConsumerCore`.
    """

    def __init__(self, session: Session, fetcher: Fetcher, settings: GroupSettings) -> None:
        subscription = TopicSubscription(session, settings.topics, settings.pattern)
        ConsumerCore.__init__(self, session, fetcher, subscription)
        self._prepare(settings)
        self._transactional = TransactionalOffsets(
            session, self.unfinished, lambda: self.member, self.rewind
        )
        self._settings = settings
        self._dead_member_wait: Task[None] | None = None
        self._was_removed = False
        session.parts.insert(0, self)

    def wait_to_retry(self, wait: RetryWait) -> Operation[bool | RebalanceEvent]:
        session, owned, member = self._session, self._iterated(), self.member
        if owned is None or member is None:
            return False
        until, offset = wait.until(session.now), wait.record.offset
        attempts = wait.attempts if self._settings.commit == "after" else None
        self._has_failed = True
        self.unfinished.sends.release_current()  # The attempt has failed, whatever its sends do.
        self._poll_timer.failed()
        if attempts is not None:
            member.poison_search.failed(owned, offset, attempts, retrying=False)
        with self._poll_timer:
            while not self.stopped:
                if event := self._next_event():
                    return event
                if member.owned.get(owned.ownership.partition) is not owned:
                    break
                is_due = session.now >= until and member.is_session_valid and not owned.is_refused
                if is_due and attempts is not None:
                    member.poison_search.failed(owned, offset, attempts, wait.then_retry)
                if is_due and member.committer.is_clear:
                    self._return_again(owned, offset)
                    return True
                yield min(self._check_outage(member), until if session.now < until else math.inf)
        return False

    def commit_dead_lettered(self, record: Record) -> Operation[None]:
        """With transactions a dead letter is committed at once, or each abort would repeat it."""
        owned, member = self._iterated(), self.member
        is_reading = owned is not None and owned.state is OwnershipState.READING
        if self._transactional.has_taken_part and member and owned and is_reading:
            member.commit_explicit({owned: record.offset + 1}, barrier=True)
        yield from ()

    def seek(self, name: TopicPartition, start: Start) -> Operation[None]:
        yield from super().seek(name, start)
        self._transactional.must_poll = False

    def await_assignment(self, refresh: bool) -> Operation[RebalanceEvent | None]:
        """Wait for an assignment. `refresh` acts on later ones too, if no record is unfinished."""
        has_assignment = self.member and self.member.has_assignment
        if has_assignment and (not refresh or self.unfinished.first_offsets()):
            return None
        with self._poll_timer:
            while not (event := self._next_event()):
                member = self._joined()
                if member.has_assignment and member.lost is None:
                    break
                yield self._check_outage(member)
        return event

    def assignment(self) -> Operation[set[TopicPartition]]:
        member = self._joined()
        partitions = yield from super().assignment()
        member.store_starts()
        while member.lost is None and not member.committer.is_clear:
            yield self._check_outage(member)
        return set() if member.lost else partitions

    def caught_up(self) -> Operation[bool]:
        member = self._joined()
        return (yield from super().caught_up()) and member.is_complete

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Operation[None]:
        self._transactional.refuse_commit()
        member, is_before = self._joined(), self._settings.commit == "before"
        _raise_if_lost(member)
        if is_before:
            self.unfinished.suspend()
        if offsets is None and (is_before or not self._has_failed):
            self.unfinished.accept()
        chosen = member.positions() if offsets is None else member.find(offsets)
        if offsets is None and (unsent := (yield from self._wait_for_sends(member, chosen))):
            raise unsent
        member.commit_explicit(chosen, barrier=is_before)
        ticket, deadline = member.committer.ticket, self._session.now + self._session.timeout
        while not member.committer.has_acknowledged(ticket):
            _raise_if_lost(member)
            if self._session.now >= deadline:
                raise member.membership.outage()
            yield deadline
        if refused := sorted(o.name for o in chosen if o.is_refused and not o.is_deleted):
            raise PartitionsLost(
                f"The offsets of {refused[:10]} were not committed: an operator has skipped "
                "records there. Poll again."
            )

    def transactional_offsets(self) -> TransactionalOffsets:
        if self._settings.commit != "manual":
            raise InvalidConfig(
                f"With commit={self._settings.commit!r} this consumer commits by itself, outside "
                'the transaction. Make it with commit="manual".'
            )
        return self._transactional

    def put_back(self) -> Operation[None]:
        if self._settings.commit != "before":
            yield from super().put_back()
        self._finish()

    def rewind(self) -> Operation[None]:
        yield from super().put_back()
        if self.member and self._settings.commit == "manual":
            for owned, position in self.member.positions().items():
                if owned.offset is not None and owned.offset != position:
                    self._fetcher.seek(owned.partition, owned.offset)

    def begin_close(self, finished: bool) -> Operation[RebalanceEvent | None]:
        self._is_closing = self._has_failed = True
        self.unfinished.suspend()
        if finished:
            self.unfinished.finish()
        yield from ()
        if self.member is None:
            return None
        self.member.poison_search.conclude()
        return self.member.drop_all() if self.member.lost else self.member.revoke_all()

    def finish_close(self) -> Operation[None]:
        session, member = self._session, self.member
        self._is_closing = True
        if member is None:
            return
        self.unfinished.suspend()
        self.unfinished.sends.end()
        unsent = yield from self._wait_for_sends(member, member.positions())
        membership, was_lost = member.membership, member.lost is not None
        member.poison_search.conclude()
        # An ordinary commit could undo that of a transaction whose outcome is still open.
        fixes_starts = not (was_lost or self._transactional.has_taken_part)
        session.spawn(member.depart("closed", fixes_starts=fixes_starts))
        given_up_at = min(membership.silent_since, session.now) + session.timeout
        deadline = max(given_up_at, session.now + _LEAST_CLOSE_SECONDS)
        expired_at = session.now + self._settings.session_timeout
        while membership.ended is None and session.now < deadline:
            if session.now >= expired_at and member.has_stored_all():
                break
            yield min(deadline, expired_at) if session.now < expired_at else deadline
        if not (was_lost or member.has_stored_all() or isinstance(member.lost, PartitionsLost)):
            cause, group = member.lost or membership.outage(), self._settings.group
            kind = type(cause) if member.lost else Unavailable
            raise kind(f"The last offsets of group {group!r} may not be committed. {cause}")
        if unsent:
            raise unsent

    def abort(self, error: Error) -> None:
        self.unfinished.finish()

    def _new_member(self) -> GroupMember:
        # A member that was removed must not take its instance id back from a successor.
        return GroupMember(
            *(self._session, self._fetcher, self._poll_timer, self._settings, self.subscription),
            may_replace=not self._was_removed,
        )

    def _iterated(self) -> OwnedPartition | None:
        """The partition of the record last returned, unless it has been released since."""
        partition, member = self.unfinished.iterated_partition, self.member
        owned = member.owned.get(partition.id) if member and partition else None
        return owned if owned and owned.partition is partition else None

    def _wait_for_sends(
        self, member: GroupMember, offsets: Mapping[OwnedPartition, int]
    ) -> Operation[Error | None]:
        """Wait until no send holds these offsets back, or give the reason why one does."""
        session, sends = self._session, self.unfinished.sends
        deadline = session.now + session.timeout
        if not sends.holds:
            return None
        with self._poll_timer:
            while member.lost is None:
                floors = sends.floors()
                if all(floors.get(o.partition, offset) >= offset for o, offset in offsets.items()):
                    break
                if failure := self._rewind_to_failed_sends(member):
                    return failure
                if session.now >= deadline:
                    return TimedOut(
                        f"Sends were not acknowledged within {session.timeout:g} s, so the records "
                        "that were in hand when they were made are not committed."
                    )
                yield session.now + SENDS_CHECK_SECONDS
        return None

    def _rewind_to_failed_sends(self, member: GroupMember) -> DeliveryError | None:
        """Go back to the records whose sends have failed, if any have, and the grace is over."""
        now, sends = self._session.now, self.unfinished.sends
        failed = sends.failures() if sends.holds else {}
        self._sends_failed_at = min(self._sends_failed_at, now) if failed else math.inf
        if now < self._sends_failed_at + _SENDS_GRACE_SECONDS:
            return None
        self._sends_failed_at = math.inf
        floors, places = sends.take_back(failed), []
        for owned in member.owned.values():
            partition, floor = owned.partition, floors.get(owned.partition)
            if floor is not None and partition.offset is not None and floor < partition.position:
                self._fetcher.seek(partition, floor)
                places.append((*owned.name, floor))
        if not places:
            return None
        topic, number, offset = min(places)
        others = f", and records of {len(places) - 1:,} other partitions" if places[1:] else ""
        errors = [copy_error(error, error.maybe_written) for error in failed.values()]
        return DeliveryError(
            "A send failed that was made with records in hand. Not committed, and next to be "
            f"handed out: partition {number} of topic {topic!r} from offset {offset}{others}. "
            f"{errors[0]}",
            errors,
        )

    def _return_again(self, owned: OwnedPartition, offset: int) -> None:
        """A failed record goes back to the handler, even if the handler's transaction rewound."""
        self._has_failed = False
        if self._transactional.must_poll:
            self._transactional.must_poll = False
            self._fetcher.seek(owned.partition, offset + 1)
            self.unfinished.hold(owned.partition, offset)

    def _replace(self, member: GroupMember, lost: Error) -> RebalanceEvent | None:
        """Drop a lost member's partitions. Once it has ended, it makes way for a new one."""
        if event := member.drop_all():
            return event
        if isinstance(ended := member.membership.ended, Fenced):
            raise copy_error(ended, maybe_written=False)
        if ended is not None:
            self.member = self._dead_member_wait = None
            if not isinstance(lost, PartitionsLost):
                raise copy_error(lost, maybe_written=False)
            self._was_removed = True
        return None

    def _may_end(self, member: GroupMember) -> bool:
        """Whether reading is over, given that each owned partition has reached its end."""
        if not (self._fetcher.ends and member.is_complete):
            return False
        if self._dead_member_wait is None:
            wait = _wait_for_dead_members(self._session, member, self._settings)
            self._dead_member_wait = self._session.spawn(wait, self._session.again)
        return self._dead_member_wait.done

    def _commit_ahead(self, member: GroupMember, count: int) -> None:
        """Commit `count` of the ready records ahead, or as many as one list would take."""
        room = POLL_BYTES
        for fetched in self._fetcher.ready:
            owned, ahead = member.owned[fetched.partition.id], fetched.cursor.copy()
            ahead.gate, ahead.open_until, first = NO_LIMIT, math.inf, ahead.position
            count -= ahead.skip(count, room)
            room -= ahead.handed_bytes
            end = max(ahead.position, first + 1)
            if end > (owned.offset or 0):
                member.committer.store(owned, end, barrier=True)
            if count <= 0 or room <= 0 or not ahead.exhausted:
                break


def _raise_if_lost(member: GroupMember) -> None:
    if member.lost is not None:
        raise copy_error(member.lost, maybe_written=False)


def _wait_for_dead_members(
    session: Session, member: GroupMember, settings: GroupSettings
) -> Operation[None]:
    """Wait until each other owner has caught up or committed, or would have expired by now.

    A member with `until` does this before it ends. Otherwise a job that restarts after a crash
    would get none of the partitions that its dead self still owns, and take that for the end.
    """
    deadline = member.membership.joined_at + settings.session_timeout + _EXPIRY_SECONDS
    first_seen: dict[PartitionId, CommittedOffset | None] = {}
    alive: set[str] = set()
    while session.now < deadline and member.lost is None:
        with suppress(Error):  # The request is repeated, and the deadline ends any outage.
            request = DescribeGroup(settings.group)
            group = yield from calls.ask_coordinator(session, request, deadline)
            others = [
                each
                for each in group.partitions
                if each.partition not in member.owned
                and member.subscription.covers(group.topic_names[each.partition.topic_id])
            ]
            for each in others:
                has_moved = first_seen.setdefault(each.partition, each.committed) != each.committed
                if has_moved and each.owner is not None:
                    alive.add(each.owner)
            silent = [each for each in others if each.owner not in alive]
            if not (yield from _any_lags(session, silent, group.topic_names, deadline)):
                return
        yield from calls.sleep(session, min(session.now + _DEAD_MEMBER_CHECK_SECONDS, deadline))


def _any_lags(
    session: Session, partitions: Iterable[ProgressInfo], names: dict[int, str], deadline: float
) -> Operation[bool]:
    committed = {
        each.partition: each.committed.offset if each.committed else 0 for each in partitions
    }
    for topic_id in sorted({partition.topic_id for partition in committed}):
        _, offsets = yield from topic_offsets(session, names[topic_id], deadline)
        for number, found in offsets.items():
            if committed.get(PartitionId(topic_id, number), found.end) < found.end:
                return True
    return False
