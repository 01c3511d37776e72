"""A consumer's time in its group under one member id: joining, heartbeats and leaving."""

import math
import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Literal, TypeVar

from mq.client.consumer.group.processes import LocalProcesses
from mq.client.consumer.partition import Start
from mq.client.consumer.subscription import TopicSubscription
from mq.client.net import calls
from mq.client.net.requests import Backoff
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Request
from mq.protocol.errors import ClientClosed, Error, Fenced, Unavailable
from mq.protocol.groups import (
    MAX_HEARTBEAT_WAIT_MS,
    Assignment,
    GroupHeartbeat,
    JoinGroup,
    LeaveGroup,
    MemberIdentity,
    PartitionOwnership,
    PatternMatches,
    StuckRecord,
)
from mq.protocol.metadata import PartitionId

Reply = TypeVar("Reply")
CommitMode = Literal["after", "before", "manual"]
Reason = Literal["closed", "stalled", "unsure"]

_TAKEOVER_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class GroupSettings:
    group: str
    topics: tuple[str, ...]
    name: Callable[[], str]
    """How operators see the member. It is asked for late, since a fork changes it."""

    start: Start = "earliest"
    commit: CommitMode = "after"
    commit_interval: float = 1.0
    instance_id: str | None = None
    session_timeout: float = 10.0
    max_poll_interval: float = 300.0
    processes: LocalProcesses | None = None
    """How a static member learns that it need not wait for its predecessor."""

    pattern: re.Pattern[str] | None = None
    """Chooses the topics, in place of `topics`."""


class MemberState(Enum):
    """A membership only moves down this table. To join again, the core makes a new one.

    State            The member                       Next
    NEW              checks that its topics exist     JOINING; ENDED if it is closed first
    JOINING          sends `JoinGroup`                STABLE with an assignment; LEAVING
    STABLE           sends heartbeats, and reads      PREPARE_LEAVING when it closes or resigns
    PREPARE_LEAVING  sends heartbeats, and commits    LEAVING once the commits are acknowledged
    LEAVING          sends `LeaveGroup`               ENDED at the reply
    ENDED            owns nothing; `ended` says why

    An error that cannot be retried, such as `Fenced`, leads from any state to ENDED. A rebalance
    leaves the member STABLE, and moves single partitions: see `OwnershipState`.
    """

    NEW = auto()
    JOINING = auto()
    STABLE = auto()
    PREPARE_LEAVING = auto()
    LEAVING = auto()
    ENDED = auto()


_STAYING = MemberState.JOINING, MemberState.STABLE, MemberState.PREPARE_LEAVING
DEPARTING = MemberState.PREPARE_LEAVING, MemberState.LEAVING, MemberState.ENDED


class GroupMembership:
    def __init__(
        self,
        session: Session,
        settings: GroupSettings,
        subscription: TopicSubscription,
        may_replace: bool,
    ) -> None:
        """`may_replace` lets a static member take its instance id from another process."""
        member_id = f"{session.random.getrandbits(96):024x}"
        if settings.instance_id is not None and settings.processes:
            member_id += f"-{settings.processes.own_mark()}"
        self.sender = MemberIdentity(settings.group, member_id, settings.instance_id)
        self.state = MemberState.NEW
        self.assignment: Assignment | None = None
        self.ownerships: dict[PartitionId, PartitionOwnership] = {}
        self.joined_at = math.inf
        self.released = 0
        self.stuck: tuple[StuckRecord, ...] = ()
        self.ended: Error | None = None
        self.session_valid_until = -math.inf
        """Until then no coordinator can have taken the member for dead."""

        self.silent_since = session.now
        """When a reply last came, or last became due."""

        self._session = session
        self._settings = settings
        self._subscription = subscription
        self._may_replace = may_replace
        self._leave_reason: Reason = "closed"
        self._is_failing = False
        self._backoff = Backoff()
        self._last_error: Error | None = None
        self._heartbeat_id: int | None = None
        session.spawn(self._dozing(self._run()), session.again)

    def report(self, released: int, stuck: tuple[StuckRecord, ...]) -> None:
        """Have a heartbeat say this at once."""
        self.released, self.stuck = released, stuck
        self._session.again()

    def prepare_leaving(self) -> None:
        if self.state is MemberState.STABLE:
            self.state = MemberState.PREPARE_LEAVING

    def leave(self, reason: Reason) -> None:
        if self.state is MemberState.NEW:
            self._end(ClientClosed("This consumer has left its group."))
        elif self.state in _STAYING:
            self.state, self._leave_reason = MemberState.LEAVING, reason
        self._session.again()

    def call(self, request: Request[Reply]) -> Operation[Reply | None]:
        """Repeat a request until a reply comes, or the membership has ended."""
        while self.ended is None:
            if (reply := (yield from self._attempt(request, lambda: True))) is not None:
                return reply
        return None

    def outage(self) -> Error:
        """Why the coordinator has not replied."""
        cause = self._last_error or "See `mq cluster health`."
        return self._session.metadata.outage() or Unavailable(
            f"The coordinator does not serve group {self.sender.group!r}. {cause}"
        )

    def _dozing(self, operation: Operation[None]) -> Operation[None]:
        """Leave the operation alone while a heartbeat is in flight and still says what it should.

        That is nearly always, and the session resumes its operations after every fetch and poll.
        """
        is_pending, metadata = self._session.requests.is_pending, self._session.metadata
        subscription = self._subscription
        with closing(operation):
            for wake_at in operation:
                state, released, stuck = self.state, self.released, self.stuck
                latest, names = metadata.latest, subscription.names
                yield wake_at
                while (
                    self._heartbeat_id is not None
                    and is_pending(self._heartbeat_id)
                    and (self.state is state and self.released == released and self.stuck is stuck)
                    and (metadata.latest is latest and subscription.names is names)
                ):
                    yield wake_at

    def _on_heartbeat_sent(self, request_id: int) -> None:
        self._heartbeat_id = request_id

    def _run(self) -> Operation[None]:
        yield from self._check_topics()
        yield from self._join()
        yield from self._send_heartbeats()
        if self.state is MemberState.LEAVING:
            yield from self.call(LeaveGroup(self.sender, self._leave_reason))
            self._end(ClientClosed("This consumer has left its group."))
        if isinstance(self.ended, Fenced):
            yield from self._notify_successor()

    def _notify_successor(self) -> Operation[None]:
        """Tell the successor that it need not wait for this session to run out."""
        session = self._session
        yield session.now  # The member suspends the cursors before the next step.
        request = LeaveGroup(self.sender)
        with suppress(Error):
            yield from calls.ask_coordinator(session, request, self.session_valid_until)

    def _check_topics(self) -> Operation[None]:
        try:
            yield from self._subscription.look_up(math.inf)
        except Error as error:
            self._end(error)

    def _join(self) -> Operation[None]:
        session, settings, replaces = self._session, self._settings, None
        if self.state is MemberState.NEW:
            self.state = MemberState.JOINING
        while self.state is MemberState.JOINING:
            request = JoinGroup(
                self.sender,
                settings.name(),
                self._subscription.names,
                round(settings.session_timeout * 1000),
                round(settings.max_poll_interval * 1000),
                replaces,
                self._is_dead(replaces),
                settings.pattern.pattern if settings.pattern else None,
            )
            reply = yield from self._attempt(request, self._is_staying)
            if isinstance(reply, Assignment):
                self._apply_assignment(reply)
            elif reply is not None and self._may_replace:
                if replaces == reply.member_id:
                    yield from calls.sleep(session, session.now + _TAKEOVER_RETRY_SECONDS)
                replaces = reply.member_id
            elif reply is not None:
                self._end(
                    Fenced(
                        f"Another process has taken over instance {settings.instance_id!r} of "
                        f"group {settings.group!r}. Give each process its own instance_id."
                    )
                )

    def _is_dead(self, member_id: str | None) -> bool:
        processes = self._settings.processes
        return bool(member_id and processes and processes.has_ended(member_id.partition("-")[2]))

    def _send_heartbeats(self) -> Operation[None]:
        session, timeout = self._session, self._settings.session_timeout
        subscription, reported = self._subscription, None
        for sequence in count(1):
            if not self._is_staying() or self.assignment is None:
                return
            # The session counts from a heartbeat's sending, so a late one asks for no long poll.
            is_urgent = self.session_valid_until - session.now < timeout / 2
            wait_ms = 0 if is_urgent else min(round(timeout * 1000 / 4), MAX_HEARTBEAT_WAIT_MS)
            seen = self.assignment.version
            names, matches = subscription.names, None
            current = names, session.metadata.coordinator()
            if subscription.pattern and current != reported:
                matches = PatternMatches(subscription.pattern.pattern, names)
            request = GroupHeartbeat(
                self.sender, sequence, seen, self.released, wait_ms, self.stuck, matches
            )

            def is_current(sent: GroupHeartbeat = request, names: tuple[str, ...] = names) -> bool:
                same = sent.released == self.released and sent.stuck is self.stuck
                return same and names is subscription.names and self._is_staying()

            reply = yield from self._attempt(
                request, is_current, wait_ms / 1000, self._on_heartbeat_sent
            )
            reported = None if reply is None else current
            if isinstance(reply, Assignment) and reply.version > seen:
                self._apply_assignment(reply)

    def _attempt(
        self,
        request: Request[Reply],
        is_wanted: Callable[[], bool],
        wait: float = 0.0,
        on_sent: Callable[[int], object] | None = None,
    ) -> Operation[Reply | None]:
        session, metadata = self._session, self._session.metadata
        sent_at, coordinator = session.now, metadata.coordinator()
        if not self._is_failing:
            self.silent_since = max(self.silent_since, sent_at + wait)

        def is_current() -> bool:
            return self.ended is None and is_wanted() and metadata.coordinator() == coordinator

        try:
            if coordinator is None:
                raise Unavailable("No coordinator is known.")
            reply = yield from calls.ask(
                session, coordinator, request, math.inf, is_current, wait, on_sent
            )
        except Error as error:
            if not error.retriable:
                self._end(error)
            elif is_wanted() and self.ended is None:
                self._is_failing, self._last_error = True, error.with_traceback(None)
                self.silent_since = min(self.silent_since, session.now)
                metadata.request_update()
                yield from calls.sleep(session, session.now + self._backoff.next())
            return None
        valid_until = sent_at + self._settings.session_timeout
        self.session_valid_until = max(self.session_valid_until, valid_until)
        self.silent_since, self._is_failing = max(self.silent_since, session.now), False
        self._backoff.reset()
        session.again()
        return reply

    def _apply_assignment(self, assignment: Assignment) -> None:
        if self.state is MemberState.JOINING:
            self.state = MemberState.STABLE
        self.assignment, self.joined_at = assignment, min(self.joined_at, self._session.now)
        self.ownerships = {ownership.partition: ownership for ownership in assignment.ownerships}

    def _is_staying(self) -> bool:
        return self.state in _STAYING

    def _end(self, error: Error) -> None:
        self.state, self.ended = MemberState.ENDED, self.ended or error.with_traceback(None)
        self._session.again()
