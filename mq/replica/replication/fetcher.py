"""The follower's side of replication: a session with each leader shard that this one follows."""

import itertools
from dataclasses import dataclass, field

from mq.protocol import fetch
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ReplicaFetch, ReplicaFetchReply, ShardId, encode_replica_fetch
from mq.replica.context import ShardContext
from mq.replica.effects import Disconnect, SendPeerRequest
from mq.replica.follower import Follower

SILENCE_SECONDS = 2.0
"""A leader responds within its keepalive, so after this long the session is taken for lost."""

_RECONNECT_SECONDS = 10.0
"""A connection that serves only patches is made anew this often, in case its peer has moved."""


@dataclass(eq=False)
class _LeaderSession:
    leader: ShardId
    leader_node_epoch: int
    number: int
    followers: dict[PartitionId, Follower] = field(default_factory=dict)
    moved: dict[PartitionId, None] = field(default_factory=dict)
    requests: int = 0
    replies: int = 0
    expires_at: float | None = None
    """`None` while the leader owes no response."""


class ReplicaFetcher:
    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self._sessions: dict[ShardId, _LeaderSession] = {}
        self.session_of: dict[PartitionId, _LeaderSession] = {}
        self.due: dict[_LeaderSession, None] = {}
        self._numbers = itertools.count(1)

    def follow(self, partition: PartitionId, follower: Follower | None) -> None:
        """Note that the partition's follower has moved on, begun or ended."""
        session = self.session_of.get(partition)
        if session and session.followers[partition] is not follower:
            del self.session_of[partition], session.followers[partition]
            session.moved.pop(partition, None)
            session = None
        if follower is None:
            return
        if session is None:
            session = self.session_of[partition] = self._session_for(follower)
            session.followers[partition] = follower
        session.moved[partition] = None
        self.due[session] = None

    def receive(self, leader: ShardId, reply: ReplicaFetchReply) -> None:
        session = self._sessions.get(leader)
        if session is None or reply.session != session.number or reply.sequence < session.replies:
            return
        if reply.sequence > session.replies:
            session.expires_at = 0.0  # The next tick begins a new session, which paces retries.
            return
        sections = fetch.decode_reply(reply.sections)
        session.replies += 1
        session.expires_at = None
        self.due[session] = None
        for position, section in sections:
            if follower := session.followers.get(position.partition):
                follower.receive(position, section)

    def tick(self, now: float) -> None:
        for session in list(self._sessions.values()):
            if not session.followers:
                self._end(session)
            elif session.expires_at is not None and session.expires_at <= now:
                self._restart(session)
        patch_peers = self._context.patch_peers
        for peer in [
            peer for peer, since in patch_peers.items() if since + _RECONNECT_SECONDS <= now
        ]:
            del patch_peers[peer]
            if peer not in self._sessions:
                self._context.effects.append(Disconnect(peer))

    def send_fetches(self, now: float) -> None:
        """Send the fetches that are due, unless the disk has yet to take in the last batches."""
        if self._context.storage.congested:
            return
        due, self.due = self.due, {}
        for session in due:
            self._send_fetch(session, now)

    def _session_for(self, follower: Follower) -> _LeaderSession:
        view, state = self._context.view, follower.state
        assert state.leader is not None
        leader = ShardId(state.leader, view.shard_of(state, state.leader))
        node_epoch = view.nodes[state.leader].epoch
        session = self._sessions.get(leader)
        if session is None:
            session = self._sessions[leader] = _LeaderSession(
                leader, node_epoch, next(self._numbers)
            )
        elif session.leader_node_epoch != node_epoch:
            session.leader_node_epoch = node_epoch
            self._restart(session)
        return session

    def _send_fetch(self, session: _LeaderSession, now: float) -> None:
        context = self._context
        if not session.followers:
            return  # Its leader's node may have been removed.
        addresses = context.view.nodes[session.leader.node].shard_addresses
        if session.leader.number >= len(addresses):
            return
        reported = (session.followers[partition].next_position() for partition in session.moved)
        positions = [position for position in reported if position]
        session.moved.clear()
        if not positions and session.expires_at is not None:
            return
        request = ReplicaFetch(
            context.me, context.node_epoch, session.number, session.requests, positions
        )
        address = addresses[session.leader.number]
        context.effects.append(
            SendPeerRequest(session.leader, address, encode_replica_fetch(request))
        )
        session.requests += 1
        if session.expires_at is None:
            session.expires_at = now + SILENCE_SECONDS

    def _restart(self, session: _LeaderSession) -> None:
        self._context.effects.append(Disconnect(session.leader))
        session.number = next(self._numbers)
        session.requests = session.replies = 0
        session.expires_at = None
        for partition, follower in session.followers.items():
            follower.cancel_fetch()
            session.moved[partition] = None
        self.due[session] = None

    def _end(self, session: _LeaderSession) -> None:
        self._context.effects.append(Disconnect(session.leader))
        del self._sessions[session.leader]
        self.due.pop(session, None)
