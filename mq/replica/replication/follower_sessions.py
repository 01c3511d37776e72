"""The leader's side of replication: a session with each follower shard that fetches from this one.

A follower sends a partition's position once, and the session keeps it until it has responded to it.
Meanwhile the position is `ready` if there is something to send for it, `throttled` if a move's
throttle holds that back, and otherwise just waits for an append.
"""

from dataclasses import dataclass, field

from mq.protocol.errors import Error, Failure
from mq.protocol.fetch import Diverged, Expired, Position, Refused
from mq.protocol.limits import MAX_FETCH_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import (
    SESSION_LOST,
    FollowerPosition,
    ReplicaFetch,
    ShardId,
    encode_reply_opening,
)
from mq.replica.context import ShardContext
from mq.replica.effects import SendPeerResponse
from mq.replica.fetch_response import FetchResponse, PartitionRead
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas
from mq.replica.replication.throttle import ReplicationThrottle

KEEPALIVE_SECONDS = 0.5
"""A fetch with nothing to send waits this long. A high watermark that moved with no records to
carry it is sent as often."""

_FIRST_REPLY_BYTES = 128 << 10
"""A follower gives up its session if a reply takes too long. Replies start at this size and double,
so that over a crowded link or from a slow disk every session still gets something through."""


@dataclass(eq=False)
class _FollowerSession:
    follower: ShardId
    node_epoch: int
    number: int
    peer: bytes
    requests: int = 0
    replies: int = 0
    requested_at: float | None = None
    """When the fetch came that still has no response."""

    filling: bool = False
    """A response is being read from disk. The next must not overtake it."""

    budget_bytes: int = _FIRST_REPLY_BYTES
    watermarks_sent_at: float = 0.0
    positions: dict[PartitionId, FollowerPosition] = field(default_factory=dict)
    """A position of another leader epoch than this shard's waits too: either side may be the
    first to hear of an election, and the other soon will."""

    ready: dict[PartitionId, None] = field(default_factory=dict)
    throttled: dict[PartitionId, None] = field(default_factory=dict)
    new_watermarks: dict[PartitionId, None] = field(default_factory=dict)


class FollowerSessions:
    def __init__(
        self, context: ShardContext, replicas: HostedReplicas, throttle: ReplicationThrottle
    ) -> None:
        self._context = context
        self._replicas = replicas
        self._throttle = throttle
        self._sessions: dict[ShardId, _FollowerSession] = {}
        self.due: dict[_FollowerSession, None] = {}
        self.watchers: dict[PartitionId, dict[ShardId, _FollowerSession]] = {}
        """For each partition, the sessions that keep a position in it."""

    def receive(self, peer: bytes, request: ReplicaFetch) -> None:
        session = self._session_for(peer, request)
        if session is None:
            return
        session.requests += 1
        session.peer = peer
        session.requested_at = self._context.clock.monotonic()
        for reported in request.positions:
            partition = reported.position.partition
            session.positions[partition] = reported
            session.ready.pop(partition, None)
            session.throttled.pop(partition, None)
            self.watchers.setdefault(partition, {})[session.follower] = session
            self._check_position(session, reported)
        self.due[session] = None

    def adopt(self, partition: PartitionId) -> None:
        """Give a leader the positions that came before it led, or before it knew the follower."""
        for session in self.watchers.get(partition, {}).values():
            self._check_position(session, session.positions[partition])

    def wake(self, partition: PartitionId) -> None:
        """A watched partition has new records, or a new high watermark."""
        for session in self.watchers[partition].values():
            position = session.positions[partition].position
            if leader := self._leader_for(position):
                if position.offset < leader.log.end_offset:
                    session.ready[partition] = None
                    self.due[session] = None
                else:
                    session.new_watermarks[partition] = None

    def tick(self) -> None:
        for session in list(self._sessions.values()):
            if session.follower.node in self._context.view.nodes:
                session.ready.update(session.throttled)
                session.throttled.clear()
                self.due[session] = None
            else:
                self._end(session)

    def respond(self, now: float) -> None:
        """Respond to each waiting fetch that has something to send, or has waited long enough."""
        due, self.due = self.due, {}
        for session in due:
            if session.requested_at is None or session.filling:
                continue
            limits = self._apply_throttle(session, now) if self._throttle.is_active else {}
            if session.ready or session.requested_at + KEEPALIVE_SECONDS <= now:
                self._respond(session, limits, now)

    def _session_for(self, peer: bytes, request: ReplicaFetch) -> _FollowerSession | None:
        """The session that the fetch continues or begins, unless it is stale or out of sequence."""
        session = self._sessions.get(request.follower)
        if session:
            ours = (session.node_epoch, session.number, session.requests)
            theirs = (request.node_epoch, request.session, request.sequence)
            if theirs <= ours:
                return session if theirs == ours else None
        if request.sequence > 0 or request.follower.node not in self._context.view.nodes:
            lost = FetchResponse(0, opening=encode_reply_opening(request.session, SESSION_LOST))
            self._context.effects.append(SendPeerResponse(peer, lost))
            return None
        if session:
            self._end(session)
        session = _FollowerSession(request.follower, request.node_epoch, request.session, peer)
        self._sessions[request.follower] = session
        return session

    def _end(self, session: _FollowerSession) -> None:
        del self._sessions[session.follower]
        session.requested_at = None
        for partition in list(session.positions):
            self._remove_position(session, partition)

    def _leader_for(self, position: Position) -> Leader | None:
        """Every fetch is checked against the current leader epoch (KIP-320)."""
        leader = self._replicas.leader(position.partition)
        return leader if leader and leader.state.leader_epoch == position.leader_epoch else None

    def _check_position(self, session: _FollowerSession, reported: FollowerPosition) -> None:
        position = reported.position
        if leader := self._leader_for(position):
            leader.record_follower_fetch(session.follower.node, session.node_epoch, reported)
            if position.offset != leader.log.end_offset or leader.divergence(position):
                session.ready[position.partition] = None
                self.due[session] = None
            else:
                session.new_watermarks[position.partition] = None

    def _apply_throttle(self, session: _FollowerSession, now: float) -> dict[PartitionId, int]:
        """Hold back the new replicas that have had their share, and give the others' limits."""
        limits = {}
        for partition in list(session.ready):
            if leader := self._replicas.leader(partition):
                allowance = self._throttle.allowance_bytes(leader, session.follower.node, now)
                if allowance == 0:
                    session.throttled[partition] = session.ready.pop(partition)
                elif allowance is not None:
                    limits[partition] = allowance
        return limits

    def _respond(
        self, session: _FollowerSession, limits: dict[PartitionId, int], now: float
    ) -> None:
        def finished(reads: list[PartitionRead]) -> None:
            session.filling = False
            for each in reads if limits else ():
                if (partition := each.position.partition) in limits:
                    self._throttle.charge(partition, session.follower.node, each.size_bytes)
            self._context.metrics.replication_bytes_out += sum(read.size_bytes for read in reads)
            self.due[session] = None

        now_ms = self._context.wall_ms()
        opening = encode_reply_opening(session.number, session.replies)
        response = FetchResponse(session.budget_bytes, finished, opening)
        session.budget_bytes = min(2 * session.budget_bytes, MAX_FETCH_BYTES)
        for partition in list(session.ready):
            position = session.positions[partition].position
            if leader := self._leader_for(position):
                if not _add_next_step(response, leader, position, limits.get(partition)):
                    break
                response.add_ages(position, now_ms)
                self._remove_position(session, partition)
            else:
                del session.ready[partition]
        if session.watermarks_sent_at + KEEPALIVE_SECONDS <= now:
            session.watermarks_sent_at = now
            self._add_watermarks(response, session)
        session.replies += 1
        session.requested_at = None
        session.filling = True
        self._context.effects.append(SendPeerResponse(session.peer, response))

    def _add_watermarks(self, response: FetchResponse, session: _FollowerSession) -> None:
        for partition in session.new_watermarks:
            position = session.positions[partition].position
            # A position that is ready may be one that diverges, and must learn nothing from ours.
            is_ready = partition in session.ready or partition in session.throttled
            if not is_ready and (leader := self._leader_for(position)):
                response.add_watermark(position, leader.log)
        session.new_watermarks.clear()

    def _remove_position(self, session: _FollowerSession, partition: PartitionId) -> None:
        del session.positions[partition]
        session.ready.pop(partition, None)
        session.throttled.pop(partition, None)
        session.new_watermarks.pop(partition, None)
        watchers = self.watchers[partition]
        del watchers[session.follower]
        if not watchers:
            del self.watchers[partition]


def _add_next_step(
    response: FetchResponse, leader: Leader, position: Position, limit_bytes: int | None
) -> bool:
    """Add what the follower must do next. False if the response has no room for it."""
    log = leader.log
    if position.offset < log.base_offset:
        try:
            response.add_notice(position, Expired(log.base_offset, log.origin()))
        except Error as error:
            response.add_notice(position, Refused(Failure.of(error)))
            leader.read_failed(error)
    elif diverged := leader.divergence(position):
        response.add_notice(position, diverged)
    elif position.offset > log.end_offset:
        response.add_notice(position, Diverged(None, 0))
    else:
        return response.add_records(leader, position, below=log.end_offset, limit_bytes=limit_bytes)
    return True
