"""The follower's side of replication: a session with each leader shard that this one follows."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from mq.protocol.sections cimport (
    AGES,
    RECORDS,
    FollowerPosition,
    SectionOpening,
    payload_of,
    take_section,
)
from mq.records.memory cimport BufferView, view_readable, view_writable, window

import itertools

from mq.protocol import fetch
from mq.protocol.errors import InvalidRequest
from mq.protocol.replication import ReplicaFetch, ShardId, encode_replica_fetch
from mq.replica.effects import Disconnect, SendPeerRequest

SILENCE_SECONDS = 2.0

# A connection that serves only patches is made anew this often, in case its peer has moved.
_RECONNECT_SECONDS = 10.0

# After a reply, the next fetch waits this long for the journal, so that it can also say that the
# reply's batches are synced. Batches that came meanwhile would have waited for that write anyway.
cdef double JOURNAL_WAIT_SECONDS = 0.01


@cython.final
cdef class _Session:
    cdef object leader, leader_node_epoch, number, requests, replies
    cdef dict followers  # by partition
    cdef dict moved  # an ordered set of those followers
    cdef double replied_at
    cdef double expires_at  # infinite while the leader owes no response

    def __cinit__(self, leader, leader_node_epoch, number):
        self.leader, self.leader_node_epoch = leader, leader_node_epoch
        self.followers, self.moved = {}, {}
        self.begin(number)

    cdef begin(self, number):
        self.number, self.requests, self.replies = number, 0, 0
        self.replied_at, self.expires_at = -INFINITY, INFINITY


@cython.final
cdef class ReplicaFetcher:
    def __cinit__(self, BaseContext context not None):
        self._context = context
        self._sessions, self._session_of, self.due = {}, {}, {}
        self._numbers = itertools.count(1)

    cpdef follow(self, partition, Follower follower):
        cdef _Session session = self._session_of.get(partition)
        if session is not None and session.followers[partition] is not follower:
            del self._session_of[partition]
            session.moved.pop(session.followers.pop(partition), None)
            session = None
        if follower is None:
            return
        if session is None:
            session = self._session_of[partition] = self._session_for(follower)
            session.followers[partition] = follower
        session.moved[follower] = None
        self.due[session] = None

    def receive(self, leader, reply):
        cdef _Session session = self._sessions.get(leader)
        if session is None or reply.session != session.number or reply.sequence < session.replies:
            return
        if reply.sequence > session.replies:
            session.expires_at = 0.0  # The next tick begins a new session, which paces retries.
            return
        cdef BufferView sections = view_readable(reply.sections)
        cdef const uint8_t* at = sections.start
        cdef const uint8_t* end = at + sections.size
        while at < end:
            if take_section(&at, end) == NULL:
                raise InvalidRequest("The message ends inside a section.")
        _deliver(session, sections.start, end)
        session.replies += 1
        session.replied_at, session.expires_at = self._context.now(), INFINITY
        self.due[session] = None

    def tick(self, double now):
        cdef _Session session
        for session in list(self._sessions.values()):
            if not session.followers:
                self._end(session)
            elif session.expires_at <= now:
                self._restart(session)
        patch_peers = self._context.patch_peers
        for peer, since in list(patch_peers.items()):
            if since + _RECONNECT_SECONDS <= now:
                del patch_peers[peer]
                if peer not in self._sessions:
                    self._context.effects.append(Disconnect(peer))

    cdef int send_fetches(self) except -1:
        """Send the fetches that are due, unless the disk has yet to take in the last batches."""
        cdef _Session session
        if self._context.storage.congested:
            return 0
        due, self.due = self.due, {}
        for session in due:
            if session.followers:  # Or else its leader's node may have been removed.
                _send_fetch(self, session)
        return 0

    def _session_for(self, follower):
        view, state = self._context.view, follower.state
        leader = ShardId(state.leader, view.shard_of(state, state.leader))
        node_epoch = view.nodes[state.leader].epoch
        cdef _Session session = self._sessions.get(leader)
        if session is None:
            session = self._sessions[leader] = _Session(leader, node_epoch, next(self._numbers))
        elif session.leader_node_epoch != node_epoch:
            session.leader_node_epoch = node_epoch
            self._restart(session)
        return session

    def _restart(self, _Session session):
        self._context.effects.append(Disconnect(session.leader))
        session.begin(next(self._numbers))
        for follower in session.followers.values():
            follower.cancel_fetch()
            session.moved[follower] = None
        self.due[session] = None

    def _end(self, _Session session):
        self._context.effects.append(Disconnect(session.leader))
        del self._sessions[session.leader]
        self.due.pop(session, None)


cdef int _deliver(_Session session, const uint8_t* at, const uint8_t* end) except -1:
    """Give each of these whole sections to its follower, with any ages that come after it."""
    cdef const SectionOpening* section
    cdef const SectionOpening* later
    cdef Follower follower
    while at < end:
        section, ages = take_section(&at, end), None
        if section.kind == AGES:
            raise InvalidRequest("The message has ages without their records.")
        if section.kind == RECORDS and at < end and (<const SectionOpening*>at).kind == AGES:
            later = take_section(&at, end)
            ages = fetch.decode_ages(window(payload_of(later), later.size))
        follower = session.followers.get((section.position.topic_id, section.position.number))
        if follower is not None:
            follower.receive(section, ages)
    return 0


cdef int _send_fetch(ReplicaFetcher fetcher, _Session session) except -1:
    cdef BaseContext context = fetcher._context
    addresses = context.view.nodes[session.leader.node].shard_addresses
    if session.leader.number >= len(addresses):
        return 0
    positions = _take_positions(session)
    if not positions:
        if session.expires_at != INFINITY:
            return 0
        is_recent = context.now() < session.replied_at + JOURNAL_WAIT_SECONDS
        if is_recent and context.storage.journal.is_writing:
            fetcher.due[session] = None
            return 0
    request = ReplicaFetch(
        context.me, context.node_epoch, session.number, session.requests, positions
    )
    context.effects.append(
        SendPeerRequest(
            session.leader, addresses[session.leader.number], encode_replica_fetch(request)
        )
    )
    session.requests += 1
    if session.expires_at == INFINITY:
        session.expires_at = context.now() + SILENCE_SECONDS
    return 0


cdef bytes _take_positions(_Session session):
    """Those of the followers that have moved, and can tell the leader so."""
    if not session.moved:
        return b""
    cdef BufferView table = view_writable(bytearray(len(session.moved) * sizeof(FollowerPosition)))
    cdef const FollowerPosition* position
    cdef Py_ssize_t size = 0
    cdef Follower follower
    for follower in session.moved:
        position = follower.next_position()
        if position != NULL:
            memcpy(table.start + size, position, sizeof(FollowerPosition))
            size += sizeof(FollowerPosition)
    session.moved.clear()
    return table.start[:size]
