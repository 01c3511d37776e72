"""Lending records in a group: only while the partitions are certainly held, and by commit mode."""

import math
from collections.abc import Mapping

from mq.client.consumer.core import ConsumerCore, PollRequest, PollResult, RebalanceEvent, RetryWait
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.commit_window import CommitWindow
from mq.client.consumer.group.dead_members import wait_for_dead_members
from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.group.poison import AttemptPlan, PoisonSearch
from mq.client.consumer.group.poll_timer import PollTimer
from mq.client.consumer.group.settings import GroupSettings
from mq.client.consumer.group.transactions import TransactionalOffsets
from mq.client.consumer.partition import Start
from mq.client.consumer.reader import POLL_BYTES, TopicPartition
from mq.client.consumer.selection import TopicSubscription
from mq.client.consumer.unfinished import OPEN
from mq.client.producer.failures import copy_error
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.errors import (
    ClientClosed,
    DeliveryError,
    Error,
    Fenced,
    InvalidConfig,
    PartitionsLost,
    TimedOut,
    Unavailable,
)
from mq.records import Record

_LEAST_PARTING_SECONDS = 1.0
_FORWARDS_LOOK_SECONDS = 0.005
_FORWARDS_GRACE_SECONDS = 0.5
"""A thread that waits for a failed send of its own has this long to read the error."""


class GroupConsumerCore(ConsumerCore):
    """It joins on first use, and again at the next read after it has been removed."""

    def __init__(self, session: Session, fetcher: Fetcher, settings: GroupSettings) -> None:
        super().__init__(session, fetcher, self)
        self.group = settings.group
        self.member: GroupMember | None = None
        self.selection = TopicSubscription(session, settings.topics, settings.pattern)
        self._participant = TransactionalOffsets(
            session, self.hand, lambda: self.member, self.rewind
        )
        self._settings = settings
        self._watch = PollTimer(session, self.hand, settings.max_poll_interval)
        self._trials = PoisonSearch(session)
        self._claims = CommitWindow()
        self._iterated: OwnedPartition | None = None
        self._vigil: Task[None] | None = None
        self._outage_raised_at = -math.inf
        self._forwards_failed_at = math.inf
        self._was_removed = self._is_closing = False
        self._has_failed = False
        """What is in hand will not be finished, so a callback's `commit()` must leave it out."""

        session.parts.insert(0, self)

    def lend(self, ask: PollRequest) -> Operation[PollResult | RebalanceEvent | None]:
        session, reading = self._session, None
        self._participant.must_poll = False
        self._finish()
        with self._watch.waiting():
            while not self.reader.stopped:
                if self._awaits_forwards():
                    if ask.remaining(session.now) <= 0:
                        return PollResult([])
                    reading = None
                    yield session.now + _FORWARDS_LOOK_SECONDS
                    continue
                if change := self._next_change():
                    return change
                member = self._joined()
                wake_at = session.now + ask.remaining(session.now)
                if not member.is_proven or member.membership.assignment is None:
                    reading = None
                else:
                    self.selection.check()
                    reading = reading or self._ready(ask)
                    try:
                        wake_at = next(reading)
                    except StopIteration as ready:
                        reading = None
                        if ready.value and (loan := self._permit(member, ask)):
                            return loan
                        if ready.value is None and self._may_end(member):
                            break
                if reading is None and ask.remaining(session.now) <= 0:
                    if session.now >= member.outage_at:
                        raise member.membership.outage()
                    return PollResult([])
                yield min(wake_at, self._check_outage(member))
        self._trials.conclude()
        return None

    def rest(self, rest: RetryWait) -> Operation[bool | RebalanceEvent]:
        session, holding, member = self._session, self._iterated, self.member
        if holding is None or member is None or holding.state == "released":
            return False
        until, offset = rest.until(session.now), rest.record.offset
        attempts = rest.attempts if self._settings.commit == "after" else None
        self._has_failed = True
        self.hand.forwards.release_current()  # The attempt has failed, whatever its sends do.
        self._watch.failed()
        if attempts is not None:
            self._trials.failed(member, holding, offset, attempts, retrying=False)
        with self._watch.waiting():
            while not self.reader.stopped:
                if change := self._next_change():
                    return change
                if member.holdings.get(holding.grant.partition) is not holding:
                    break
                is_due = session.now >= until and member.is_proven and not holding.is_refused
                if is_due and attempts is not None:
                    self._trials.failed(member, holding, offset, attempts, rest.then_retry)
                if is_due and member.committer.is_clear:
                    self._hand_out_again(holding, offset)
                    return True
                yield min(self._check_outage(member), until if session.now < until else math.inf)
        return False

    def pass_over(self, record: Record) -> Operation[None]:
        """Among transactions it is committed at once, or each abort would bring it back."""
        holding, member = self._iterated, self.member
        if self._participant.has_taken_part and member and holding and holding.state == "read":
            member.commit_asked({holding: record.offset + 1}, barrier=True)
        yield from ()

    def seek(self, partition: TopicPartition, start: Start) -> Operation[None]:
        yield from super().seek(partition, start)
        self._participant.must_poll = False

    def settle(self, refresh: bool) -> Operation[RebalanceEvent | None]:
        if self.member and self.member.has_adopted and (not refresh or self.hand.undone()):
            return None
        with self._watch.waiting():
            while not (change := self._next_change()):
                member = self._joined()
                if member.has_adopted and member.lost is None:
                    break
                yield self._check_outage(member)
        return change

    def assignment(self) -> Operation[set[TopicPartition]]:
        member = self._joined()
        partitions = yield from self.reader.assignment()
        member.store_starts()
        while member.lost is None and not member.committer.is_clear:
            yield self._check_outage(member)
        return set() if member.lost else partitions

    def caught_up(self) -> Operation[bool]:
        member = self._joined()
        return (yield from self.reader.caught_up()) and member.is_complete

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Operation[None]:
        self._participant.refuse_commit()
        member, is_before = self._joined(), self._settings.commit == "before"
        _raise_if_lost(member)
        if is_before:
            self.hand.shut()
        if offsets is None and (is_before or not self._has_failed):
            self.hand.accept()
        chosen = member.positions() if offsets is None else member.find(offsets)
        if offsets is None and (unsent := (yield from self._outwait_forwards(member, chosen))):
            raise unsent
        member.commit_asked(chosen, barrier=is_before)
        ticket, deadline = member.committer.ticket, self._session.now + self._session.timeout
        while not member.committer.has_answered(ticket):
            _raise_if_lost(member)
            if self._session.now >= deadline:
                raise member.membership.outage()
            yield deadline
        if refused := sorted(h.name for h in chosen if h.is_refused and not h.is_deleted):
            raise PartitionsLost(
                f"The offsets of {refused[:10]} were not committed: an operator has skipped "
                "records there. Poll again."
            )

    def participant(self) -> TransactionalOffsets:
        if self._settings.commit != "manual":
            raise InvalidConfig(
                f"With commit={self._settings.commit!r} this consumer commits by itself, outside "
                'the transaction. Make it with commit="manual".'
            )
        return self._participant

    def put_back(self) -> Operation[None]:
        if self._settings.commit != "before":
            yield from super().put_back()
        self._finish()

    def rewind(self) -> Operation[None]:
        yield from super().put_back()
        if self.member and self._settings.commit == "manual":
            for holding, position in self.member.positions().items():
                if holding.offset is not None and holding.offset != position:
                    self._fetcher.seek(holding.stream, holding.offset)

    def part(self, finished: bool) -> Operation[RebalanceEvent | None]:
        self._is_closing = self._has_failed = True
        self.hand.shut()
        if finished:
            self.hand.finish()
        self._trials.conclude()
        yield from ()
        if self.member is None:
            return None
        return self.member.drop_all() if self.member.lost else self.member.revoke_all()

    def leave(self) -> Operation[None]:
        session, member = self._session, self.member
        self._is_closing = True
        if member is None:
            return
        self.hand.shut()
        self.hand.forwards.end()
        unsent = yield from self._outwait_forwards(member, member.positions())
        membership, was_lost = member.membership, member.lost is not None
        self._trials.conclude()
        # An ordinary commit could undo that of a transaction whose outcome is still open.
        fixes_starts = not (was_lost or self._participant.has_taken_part)
        session.spawn(member.depart("closed", fixes_starts=fixes_starts))
        given_up_at = min(membership.silent_since, session.now) + session.timeout
        deadline = max(given_up_at, session.now + _LEAST_PARTING_SECONDS)
        expired_at = session.now + self._settings.session_timeout
        while membership.ended is None and session.now < deadline:
            if session.now >= expired_at and member.has_stored_all():
                break
            yield min(deadline, expired_at) if session.now < expired_at else deadline
        if not (was_lost or member.has_stored_all() or isinstance(member.lost, PartitionsLost)):
            cause = member.lost or membership.outage()
            kind = type(cause) if member.lost else Unavailable
            raise kind(f"The last offsets of group {self.group!r} may not be committed. {cause}")
        if unsent:
            raise unsent

    def is_settled(self) -> bool:
        """For the reader: the streams that there are now are those to read."""
        return True

    def advance(self) -> float:
        self.selection.refresh()
        return self.member.advance() if self.member else math.inf

    def abort(self, error: Error) -> None:
        self.hand.finish()

    def _joined(self) -> GroupMember:
        if self.member is None:
            # A member that was removed must not take its instance id back from a successor.
            self.member = GroupMember(
                *(self._session, self._fetcher, self.hand, self._watch, self._settings),
                self.selection,
                may_replace=not self._was_removed,
            )
        return self.member

    def _check_outage(self, member: GroupMember) -> float:
        """Raise an outage once in each timeout, or say when that is due."""
        due = max(member.outage_at, self._outage_raised_at + self._session.timeout)
        if self._session.now >= due:
            self._outage_raised_at = self._session.now
            raise member.membership.outage()
        return due

    def _awaits_forwards(self) -> bool:
        """Whether sends must be settled before more is handed out. It raises one that failed."""
        member, forwards = self.member, self.hand.forwards
        if member is None or member.lost or self._is_closing:
            return False
        if failure := self._take_back_failed(member):
            raise failure
        is_in_grace = self._forwards_failed_at < math.inf
        return is_in_grace or (member.must_release and forwards.is_pending())

    def _outwait_forwards(
        self, member: GroupMember, offsets: Mapping[OwnedPartition, int]
    ) -> Operation[Error | None]:
        """Wait until no send holds these offsets back, or give the reason why one does."""
        session, forwards = self._session, self.hand.forwards
        deadline = session.now + session.timeout
        if not forwards.has_holds:
            return None
        with self._watch.waiting():
            while member.lost is None:
                floors = forwards.floors()
                if all(floors.get(h.stream, offset) >= offset for h, offset in offsets.items()):
                    break
                if failure := self._take_back_failed(member):
                    return failure
                if session.now >= deadline:
                    return TimedOut(
                        f"Sends were not acknowledged within {session.timeout:g} s, so the records "
                        "that were in hand when they were made are not committed."
                    )
                yield session.now + _FORWARDS_LOOK_SECONDS
        return None

    def _take_back_failed(self, member: GroupMember) -> DeliveryError | None:
        """Go back to the records whose sends have failed, if any have, and the grace is over."""
        now, forwards = self._session.now, self.hand.forwards
        failed = forwards.failures() if forwards.has_holds else {}
        self._forwards_failed_at = min(self._forwards_failed_at, now) if failed else math.inf
        if now < self._forwards_failed_at + _FORWARDS_GRACE_SECONDS:
            return None
        self._forwards_failed_at = math.inf
        floors, places = forwards.take_back(failed), []
        for holding in member.holdings.values():
            stream = holding.stream
            if stream in floors and stream.offset is not None and floors[stream] < stream.position:
                self._fetcher.seek(stream, floors[stream])
                places.append((*holding.name, floors[stream]))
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

    def _finish(self) -> None:
        self.hand.finish()
        self._iterated, self._has_failed = None, False
        self._claims.close(self._session.now)
        self._trials.conclude()
        self._watch.moved()

    def _hand_out_again(self, holding: OwnedPartition, offset: int) -> None:
        """A failed record is back with the caller, even if its handler's transaction rewound."""
        self._has_failed = False
        if self._participant.must_poll:
            self._participant.must_poll = False
            self._fetcher.seek(holding.stream, offset + 1)
            self.hand.hold(holding.stream, offset)

    def _next_change(self) -> RebalanceEvent | None:
        if self._is_closing:
            raise ClientClosed("This client is closed. Make a new one.")
        member = self._joined()
        if (lost := member.lost) is None:
            return member.next_change() if member.has_news else None
        if change := member.drop_all():
            return change
        if isinstance(ended := member.membership.ended, Fenced):
            raise copy_error(ended, maybe_written=False)
        if ended is not None:
            self.member, self._vigil, self._trials = None, None, PoisonSearch(self._session)
            if not isinstance(lost, PartitionsLost):
                raise copy_error(lost, maybe_written=False)
            self._was_removed = True
        return None

    def _may_end(self, member: GroupMember) -> bool:
        """Whether reading is over, given that each partition held has reached its end."""
        if not (self._fetcher.ends and member.is_complete):
            return False
        if self._vigil is None:
            vigil = wait_for_dead_members(self._session, member, self._settings)
            self._vigil = self._session.spawn(vigil, self._session.again)
        return self._vigil.done

    def _permit(self, member: GroupMember, ask: PollRequest) -> PollResult | None:
        """Lend what is ready, unless a commit has to be durable first."""
        ask.gather = 0.0
        ask.chained &= self._settings.commit != "before"
        chunks = self._chunks_for(ask)
        holdings = [member.holdings[chunk.stream.partition] for chunk in chunks]
        if any(holding.is_refused for holding in holdings):
            return None
        plan, gates, first = AttemptPlan(OPEN), [OPEN] * len(chunks), chunks[0].cursor.position
        if self._settings.commit == "before":
            if first >= (holdings[0].offset or 0):
                self._claim(member, ask.most or self._claims.size)
            gates = [holding.offset or 0 for holding in holdings]
        elif self._settings.commit == "after" and ask.retries is not None:
            plan = self._trials.plan(member, holdings[0], chunks[0], ask.retries)
            gates = [plan.gate]
        if not member.committer.is_clear:
            return None
        self._iterated = holdings[0]
        self._claims.open(self._session.now, min(gates[0], chunks[0].next_offset) - first)
        cursors = self._lend(gates, ask).cursors
        self.hand.end_at(member.membership.proven_until)
        return PollResult(cursors, plan.attempts, plan.is_fatal)

    def _claim(self, member: GroupMember, count: int) -> None:
        """Commit `count` of the ready records ahead, or as many as one list would take."""
        room = POLL_BYTES
        for chunk in self._fetcher.ready:
            holding, ahead = member.holdings[chunk.stream.partition], chunk.cursor.copy()
            ahead.gate, ahead.open_until, first = OPEN, math.inf, ahead.position
            count -= ahead.skip(count, room)
            room -= ahead.handed_bytes
            end = max(ahead.position, first + 1)
            if end > (holding.offset or 0):
                member.committer.store(holding, end, barrier=True)
            if count <= 0 or room <= 0 or not ahead.exhausted:
                break


def _raise_if_lost(member: GroupMember) -> None:
    if member.lost is not None:
        raise copy_error(member.lost, maybe_written=False)
