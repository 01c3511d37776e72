"""Consumers' fetch sessions and their long polls. Consumers see only what is committed.

A session remembers its client's position in each partition, so a fetch does work only for
partitions with new records. This module decides what to read, and plans the reads into a
`FetchResponse`. How the records then travel is up to the response: it copies them, unless it is
the Kafka listener's kind (see `sendfile.py`).
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mq.auth.authorizer import Rights
from mq.log import Log
from mq.protocol import fetch
from mq.protocol.errors import Busy, Failure, InvalidRequest, OffsetOutOfRange, Unauthorized
from mq.protocol.fetch import MAX_WAIT_MS, Expired, Fetch, Notice, Position, Refused
from mq.protocol.limits import MAX_FETCH_BYTES, MAX_FETCHES_IN_FLIGHT
from mq.protocol.metadata import PartitionId
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, SendFetchResponse
from mq.replica.fetch_response import FetchResponse, OnFinish, PartitionRead
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas

IDLE_SECONDS = 5.0
"""The router cannot tell that a client has left, so a session ends after this long idle."""

_PAST_THE_END = Refused(Failure.of(OffsetOutOfRange("The offset is past the end of the log.")))


class _PendingFetch(NamedTuple):
    caller: Caller
    max_bytes: int
    deadline: float


@dataclass(eq=False, slots=True)
class ConsumerSession:
    client: bytes
    number: int
    committed: bool
    new_response: Callable[[int, OnFinish], FetchResponse] = FetchResponse
    waits_past_end: bool = True
    """Whether a position beyond the log's end waits for its record, or is out of range."""

    partition_max_bytes: dict[PartitionId, int] = field(default_factory=dict)
    fetches: int = 0
    pending: deque[_PendingFetch] = field(default_factory=deque)
    positions: dict[PartitionId, Position] = field(default_factory=dict)
    ready: dict[PartitionId, None] = field(default_factory=dict)
    """The partitions that may have records or an error. One that is served goes to the back."""

    changed: dict[PartitionId, None] = field(default_factory=dict)
    """The ready partitions that were added or woken since the last response was planned."""

    filling: bool = False
    """A response is being read. Until it is, nobody knows where the next one begins."""

    idle_since: float = 0.0


def visible_end(log: Log, committed: bool) -> int:
    """A reader of committed records stops before the first transaction that may yet abort."""
    return log.stable_offset if committed else log.high_watermark


class FetchRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._sessions: dict[bytes, ConsumerSession] = {}
        self.watchers: dict[PartitionId, dict[ConsumerSession, None]] = {}
        self.due: dict[ConsumerSession, None] = {}
        """The sessions that `respond` must look at."""

    def receive(self, caller: Caller, body: memoryview) -> None:
        request = fetch.decode_request(body)
        self.add_fetch(self.session_for(caller.client, request), caller, request)

    def add_fetch(self, session: ConsumerSession, caller: Caller, request: Fetch) -> None:
        session.fetches += 1
        for position in request.positions:
            session.positions[position.partition] = position
            session.ready[position.partition] = session.changed[position.partition] = None
            self.watchers.setdefault(position.partition, {})[session] = None
        now = self._context.clock.monotonic()
        deadline = now + min(request.wait_ms, MAX_WAIT_MS) / 1000
        max_bytes = min(request.max_bytes, MAX_FETCH_BYTES)
        session.pending.append(_PendingFetch(caller, max_bytes, deadline))
        self._respond(session, now)

    def wake(self, partition: PartitionId) -> None:
        """Mark a watched partition as ready in each session that can get something from it."""
        leader = self._replicas.leader(partition)
        for session in self.watchers[partition]:
            if _is_ready(leader, session.positions[partition], session.committed):
                session.ready[partition] = session.changed[partition] = None
                self.due[session] = None

    def tick(self, now: float) -> None:
        for session in list(self._sessions.values()):
            if session.pending:
                self.due[session] = None
            elif not session.filling and session.idle_since + IDLE_SECONDS <= now:
                self._end(session)

    def respond(self, now: float) -> None:
        """Respond to each waiting fetch that has something to send, or has waited long enough."""
        due, self.due = self.due, {}
        for session in due:
            self._respond(session, now)

    def end_wait(self, client: bytes) -> None:
        if session := self._sessions.get(client):
            session.pending = deque(each._replace(deadline=0) for each in session.pending)
            self.due[session] = None

    def end(self, client: bytes) -> None:
        if session := self._sessions.get(client):
            self._end(session)

    def end_all(self) -> None:
        """Make every consumer begin a new session, as its key or its rights may be gone."""
        for session in list(self._sessions.values()):
            self._end(session)

    def session_for(self, client: bytes, request: Fetch) -> ConsumerSession:
        session = self._sessions.get(client)
        if request.sequence == 0:
            if session:
                self._end(session)
            session = self._sessions[client] = ConsumerSession(
                client, request.session, request.committed
            )
        elif (
            not session or session.number != request.session or session.fetches != request.sequence
        ):
            raise Busy("The shard has no such fetch session. Begin another.")
        elif (
            len(session.pending) >= MAX_FETCHES_IN_FLIGHT
            or len(session.positions) + len(request.positions) > fetch.MAX_POSITIONS
        ):
            raise InvalidRequest(
                f"A fetch session has at most {MAX_FETCHES_IN_FLIGHT} fetches in flight and "
                f"{fetch.MAX_POSITIONS:,} partitions."
            )
        return session

    def _respond(self, session: ConsumerSession, now: float) -> None:
        while session.pending and not session.filling:
            pending = session.pending[0]
            if session.ready and not (response := self._plan(session, pending, now)).empty:
                session.filling = True
                self._context.effects.append(SendFetchResponse(pending.caller, response))
            elif pending.deadline <= now:
                self._context.reply(pending.caller, b"")
            else:
                return
            session.pending.popleft()
            session.idle_since = now

    def _plan(self, session: ConsumerSession, pending: _PendingFetch, now: float) -> FetchResponse:
        """Plan a read of each ready partition, until the response is full."""
        response = session.new_response(pending.max_bytes, partial(self._advance, session, now))
        ready, committed = session.ready, session.committed
        rights = self._context.authorizer.rights_of(session.client)
        for partition in list(ready):
            position = session.positions[partition]
            leader = self._replicas.leader(partition)
            if rights.limited and (denial := _denial(rights, partition)):
                self._context.metrics.refused(denial)
                self._drop(session, response, position, Refused(Failure.of(denial)))
            elif leader is None or position.leader_epoch != leader.state.leader_epoch:
                refusal = self._replicas.refusal(partition)
                self._context.metrics.refused(refusal)
                self._drop(session, response, position, Refused(Failure.of(refusal)))
            elif position.offset < leader.log.start_offset:
                self._drop(session, response, position, Expired(leader.log.start_offset))
            elif diverged := leader.divergence(position):
                self._drop(session, response, position, diverged)
            elif not session.waits_past_end and position.offset > leader.log.end_offset:
                self._drop(session, response, position, _PAST_THE_END)
            elif response.add_records(
                leader,
                position,
                visible_end(leader.log, committed),
                committed,
                session.partition_max_bytes.get(partition),
            ):
                del ready[partition]
            else:
                break
            if response.size > MAX_FETCH_BYTES:
                break
        if ready:
            response.add_unread(map(self._replicas.leader, session.changed))
        session.changed.clear()
        return response

    def _drop(
        self, session: ConsumerSession, response: FetchResponse, position: Position, notice: Notice
    ) -> None:
        response.add_notice(position, notice)
        self.remove(session, position.partition)

    def _advance(
        self, session: ConsumerSession, planned_at: float, reads: list[PartitionRead]
    ) -> None:
        """A response has been sent, so move each of its positions to where its records ended."""
        self._context.metrics.fetched(reads, self._context.clock.monotonic() - planned_at)
        session.filling = False
        self.due[session] = None
        for read in reads:
            partition, leader_epoch, _, _ = read.position
            if session.positions.get(partition) is not read.position:
                continue
            if read.next_offset is None:
                self.remove(session, partition)
                continue
            # A leader's log only grows, so a position that it gave cannot diverge from it.
            position = Position(partition, leader_epoch, read.next_offset, None)
            session.positions[partition] = position
            if _is_ready(self._replicas.leader(partition), position, session.committed):
                session.ready[partition] = None

    def remove(self, session: ConsumerSession, partition: PartitionId) -> None:
        del session.positions[partition]
        session.ready.pop(partition, None)
        session.changed.pop(partition, None)
        session.partition_max_bytes.pop(partition, None)
        watchers = self.watchers[partition]
        del watchers[session]
        if not watchers:
            del self.watchers[partition]

    def _end(self, session: ConsumerSession) -> None:
        del self._sessions[session.client]
        for partition in list(session.positions):
            self.remove(session, partition)
        while session.pending:
            self._context.reply(session.pending.popleft().caller, b"")


def _denial(rights: Rights, partition: PartitionId) -> Unauthorized | None:
    try:
        rights.require_topic("read", partition.topic_id)
    except Unauthorized as error:
        return error
    return None


def _is_ready(leader: Leader | None, position: Position, committed: bool) -> bool:
    return (
        leader is None
        or position.leader_epoch != leader.state.leader_epoch
        or position.offset < visible_end(leader.log, committed)
    )
