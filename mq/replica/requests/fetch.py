"""Consumers' fetch sessions and their long polls. They see only what lies below the high watermark.

A session remembers where its client stands, so a fetch costs what its news costs, however many
partitions are quiet.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mq.auth.authorizer import Rights
from mq.log import Log
from mq.protocol import fetch, sendfile
from mq.protocol.errors import Busy, Failure, InvalidRequest, OffsetOutOfRange, Unauthorized
from mq.protocol.fetch import MAX_WAIT_MS, Expired, Fetch, Notice, Position, Refused
from mq.protocol.limits import MAX_FETCH_BYTES, MAX_FETCHES_IN_FLIGHT
from mq.protocol.metadata import PartitionId
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, Reply, SendFetchResponse
from mq.replica.fetch_response import FetchResponse, PartitionRead
from mq.replica.leader import Leader
from mq.replica.replicas import HostedReplicas
from mq.replica.requests.sendfile import FileSharer, SendfileResponse

IDLE_SECONDS = 5.0
"""The router cannot tell that a client has left, so a session ends after this long idle."""

_PAST_THE_END = Refused(Failure.of(OffsetOutOfRange("The offset is past the end of the log.")))
"""Kafka's answer. A native consumer may wait there."""


class _PendingFetch(NamedTuple):
    caller: Caller
    max_bytes: int
    deadline: float


@dataclass(slots=True)
class _Borrowing:
    """What a session of the Kafka listener has beyond any other."""

    files: FileSharer
    max_bytes: dict[PartitionId, int] = field(default_factory=dict)
    untold: dict[PartitionId, None] = field(default_factory=dict)
    """The partitions whose marks go with the next answer, even if it has no room for records."""


@dataclass(eq=False, slots=True)
class _Session:
    client: bytes
    number: int
    committed: bool
    fetches: int = 0
    pending: deque[_PendingFetch] = field(default_factory=deque)
    positions: dict[PartitionId, Position] = field(default_factory=dict)
    ready: dict[PartitionId, None] = field(default_factory=dict)
    """The partitions that may have news. One that is served goes to the back."""

    filling: bool = False
    """An answer is being read. Only then is it known where the next begins."""

    idle_since: float = 0.0
    borrowing: _Borrowing | None = None


def visible_end(log: Log, committed: bool) -> int:
    """A reader of committed records stops before the first transaction that may yet abort."""
    return log.stable_offset if committed else log.high_watermark


class FetchRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._sessions: dict[bytes, _Session] = {}
        self._watchers: dict[PartitionId, dict[_Session, None]] = {}
        self._due: dict[_Session, None] = {}

    def receive(self, caller: Caller, body: memoryview) -> None:
        request = fetch.decode_request(body)
        self._add_fetch(self._session_for(caller.client, request), caller, request)

    def sendfile_fetch(self, caller: Caller, body: memoryview, files: FileSharer) -> None:
        match sendfile.decode_request(body):
            case sendfile.SendfileFetch(sequence, wait_ms, max_bytes, committed, added, removed):
                positions = [Position(w.partition, w.leader_epoch, w.offset, None) for w in added]
                request = Fetch(wait_ms, max_bytes, positions, committed, sequence=sequence)
                session = self._session_for(caller.client, request)
                borrowing = session.borrowing = session.borrowing or _Borrowing(files)
                for partition in removed:
                    if partition in session.positions:
                        self._remove(session, partition)
                for wanted in added:
                    borrowing.max_bytes[wanted.partition] = wanted.max_bytes
                    borrowing.untold[wanted.partition] = None
                    if self._replicas.get(wanted.partition):
                        self._context.metrics.kafka_topics.add(wanted.partition.topic_id)
                self._add_fetch(session, caller, request)
            case sendfile.EndWait():
                if hurried := self._sessions.get(caller.client):
                    hurried.pending = deque(
                        pending._replace(deadline=0) for pending in hurried.pending
                    )
                    self._due[hurried] = None
            case sendfile.CloseSession():
                self.end(caller.client)

    def _add_fetch(self, session: _Session, caller: Caller, request: Fetch) -> None:
        session.fetches += 1
        for position in request.positions:
            session.positions[position.partition] = position
            session.ready[position.partition] = None
            self._watchers.setdefault(position.partition, {})[session] = None
        now = self._context.clock.monotonic()
        deadline = now + min(request.wait_ms, MAX_WAIT_MS) / 1000
        session.pending.append(
            _PendingFetch(caller, min(request.max_bytes, MAX_FETCH_BYTES), deadline)
        )
        self._respond(session, now)

    def wake(self, partition: PartitionId) -> None:
        """Tell the sessions for which a change to the partition is news."""
        if watchers := self._watchers.get(partition):
            leader = self._replicas.leader(partition)
            for session in watchers:
                if _is_ready(leader, session.positions[partition], session.committed):
                    session.ready[partition] = None
                    self._due[session] = None
                    if session.borrowing:
                        session.borrowing.untold[partition] = None

    def tick(self, now: float) -> None:
        for session in list(self._sessions.values()):
            if session.pending:
                self._due[session] = None
            elif not session.filling and session.idle_since + IDLE_SECONDS <= now:
                self._end(session)

    def respond(self, now: float) -> None:
        """Answer each open fetch that has news, or has waited long enough."""
        if self._due:
            due, self._due = self._due, {}
            for session in due:
                self._respond(session, now)

    def end(self, client: bytes) -> None:
        if session := self._sessions.get(client):
            self._end(session)

    def end_all(self) -> None:
        """Have every reader begin again, as its key or its rights may be gone."""
        for session in list(self._sessions.values()):
            self._end(session)

    def _session_for(self, client: bytes, request: Fetch) -> _Session:
        session = self._sessions.get(client)
        if request.sequence == 0:
            if session:
                self._end(session)
            session = self._sessions[client] = _Session(client, request.session, request.committed)
        elif not session or (session.number, session.fetches) != (
            request.session,
            request.sequence,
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

    def _respond(self, session: _Session, now: float) -> None:
        while session.pending and not session.filling:
            pending = session.pending[0]
            if session.ready and not (response := self._plan(session, pending, now)).empty:
                session.filling = True
                self._context.effects.append(SendFetchResponse(pending.caller, response))
            elif pending.deadline <= now:
                self._respond_empty(pending)
            else:
                return
            session.pending.popleft()
            session.idle_since = now

    def _plan(self, session: _Session, pending: _PendingFetch, now: float) -> FetchResponse:
        advance = partial(self._advance, session, now)
        if (borrowing := session.borrowing) is None:
            response = FetchResponse(pending.max_bytes, on_finish=advance)
            self._add_partitions(session, response, {})
            return response
        response = SendfileResponse(pending.max_bytes, borrowing.files, advance)
        self._add_partitions(session, response, borrowing.max_bytes)
        for partition in borrowing.untold:
            if leader := self._replicas.leader(partition):
                response.add_marks(leader.log)
        borrowing.untold.clear()
        return response

    def _add_partitions(
        self, session: _Session, response: FetchResponse, limits: dict[PartitionId, int]
    ) -> None:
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
            elif session.borrowing and position.offset > leader.log.end_offset:
                self._drop(session, response, position, _PAST_THE_END)
            elif response.add_records(
                leader,
                position,
                visible_end(leader.log, committed),
                committed,
                limits.get(partition),
            ):
                del ready[partition]
            else:
                break
            if response.size > MAX_FETCH_BYTES:
                break

    def _drop(
        self, session: _Session, response: FetchResponse, position: Position, notice: Notice
    ) -> None:
        response.add_notice(position, notice)
        self._remove(session, position.partition)

    def _advance(self, session: _Session, planned_at: float, reads: list[PartitionRead]) -> None:
        """An answer has gone: its partitions stand where it ended."""
        self._context.metrics.fetched(reads, self._context.clock.monotonic() - planned_at)
        session.filling = False
        self._due[session] = None
        for read in reads:
            partition, leader_epoch, _, _ = read.position
            if session.positions.get(partition) is not read.position:
                continue
            if read.next_offset is None:
                self._remove(session, partition)
                continue
            # A leader's log only grows, so a position that it gave cannot diverge from it.
            position = Position(partition, leader_epoch, read.next_offset, None)
            session.positions[partition] = position
            if _is_ready(self._replicas.leader(partition), position, session.committed):
                session.ready[partition] = None

    def _remove(self, session: _Session, partition: PartitionId) -> None:
        del session.positions[partition]
        session.ready.pop(partition, None)
        if session.borrowing:
            del session.borrowing.max_bytes[partition]
            session.borrowing.untold.pop(partition, None)
        watchers = self._watchers[partition]
        del watchers[session]
        if not watchers:
            del self._watchers[partition]

    def _end(self, session: _Session) -> None:
        del self._sessions[session.client]
        for partition in list(session.positions):
            self._remove(session, partition)
        while session.pending:
            self._respond_empty(session.pending.popleft())

    def _respond_empty(self, pending: _PendingFetch) -> None:
        caller = pending.caller
        self._context.effects.append(Reply(caller.client, caller.header.reply(0), b""))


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
