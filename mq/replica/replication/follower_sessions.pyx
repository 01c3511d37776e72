"""The leader's side of replication: a session with each follower shard that fetches from this one.

A follower sends a partition's position once, and the session waits with it until it has responded
to it. Meanwhile the position is `ready` if there is something to send for it, `throttled` if a
move's throttle holds that back, and otherwise just waits for an append.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from mq.log.append cimport BaseLog, BaseSegment, end_offset
from mq.protocol.sections cimport FollowerPosition
from mq.records.memory cimport BufferView, view_readable
from mq.replica.commit cimport BaseLeader
from mq.replica.fetch_response cimport FetchPosition, FetchResponse, PartitionRead

from functools import partial

from mq.protocol.errors import Error, Failure, InvalidRequest
from mq.protocol.fetch import Diverged, Expired, Refused
from mq.protocol.limits import MAX_FETCH_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import SESSION_LOST, encode_reply_opening
from mq.replica.effects import SendPeerResponse

KEEPALIVE_SECONDS = 0.5

# A follower gives up its session if a reply takes too long. Replies start at this size and double,
# so that over a crowded link or from a slow disk every session still gets something through.
_FIRST_REPLY_BYTES = 128 << 10


@cython.final
cdef class _Session:
    cdef object follower, node_id, number, peer, requests, replies, budget_bytes
    cdef uint64_t node_epoch
    cdef bint is_requested  # A fetch has come that still has no response.
    cdef double requested_at, watermarks_sent_at
    cdef bint filling  # A response is being read from disk. The next must not overtake it.
    cdef dict places  # by partition
    cdef dict ready, throttled, new_watermarks  # ordered sets of places

    def __cinit__(self, request):
        self.follower, self.node_id = request.follower, request.follower.node
        self.node_epoch, self.number = request.node_epoch, request.session
        self.requests = self.replies = 0
        self.budget_bytes = _FIRST_REPLY_BYTES
        self.places, self.ready, self.throttled, self.new_watermarks = {}, {}, {}, {}


@cython.final
cdef class _Place:
    """What a follower last said of one partition.

    A position of another leader epoch than this shard's waits too: either side may be the first to
    hear of an election, and the other soon will.
    """

    cdef _Session session
    cdef FetchPosition position
    cdef int64_t cleaned_offset, deleted_below
    cdef bint is_waiting  # Until it has had its response.


@cython.final
cdef class FollowerSessions:
    def __cinit__(self, BaseContext context not None, throttle):
        self._context, self._throttle = context, throttle
        self._sessions, self._watchers, self.due = {}, {}, {}

    def receive(self, peer, request):
        cdef BufferView table = view_readable(request.positions)
        if table.size % sizeof(FollowerPosition):
            raise InvalidRequest("The message ends inside a position.")
        cdef _Session session = self._session_for(peer, request)
        if session is None:
            return
        session.requests += 1
        session.peer = peer
        session.is_requested, session.requested_at = True, self._context.now()
        cdef FollowerPosition* reported = <FollowerPosition*>table.start
        cdef _Place place
        for _ in range(table.size // sizeof(FollowerPosition)):
            key = reported.position.topic_id, reported.position.number
            place = session.places.get(key)
            if place is None:
                place = self._add_place(session, PartitionId(*key))
            elif place.is_waiting:
                session.ready.pop(place, None)
                session.throttled.pop(place, None)
            # A response that is being filled still has the last position, so this is a new one.
            partition = place.position.partition
            place.position = FetchPosition.__new__(FetchPosition)
            place.position.partition, place.position.wire = partition, reported.position
            place.cleaned_offset = reported.cleaned_offset
            place.deleted_below = reported.deleted_below
            place.is_waiting = True
            _check(self, place)
            reported += 1
        self.due[session] = None

    def adopt(self, partition):
        cdef _Place place
        for place in self._watchers.get(partition, ()):
            if place.is_waiting:
                _check(self, place)

    cpdef wake(self, partition):
        cdef _Place place
        cdef BaseLeader leader
        for place in <tuple>self._watchers.get(partition, ()):
            leader = _leader_for(self._context, place) if place.is_waiting else None
            if leader is None:
                continue
            if place.position.wire.offset < end_offset(leader.log):
                place.session.ready[place] = None
                self.due[place.session] = None
            else:
                place.session.new_watermarks[place] = None

    def tick(self):
        cdef _Session session
        for session in list(self._sessions.values()):
            if session.node_id in self._context.view.nodes:
                session.ready.update(session.throttled)
                session.throttled.clear()
                self.due[session] = None
            else:
                self._end(session)

    cdef int respond(self) except -1:
        """Respond to each waiting fetch that has something to send, or has waited long enough."""
        cdef _Session session
        cdef double now = self._context.now()
        due, self.due = self.due, {}
        for session in due:
            if not session.is_requested or session.filling:
                continue
            if self._throttle.is_active:
                self._apply_throttle(session, now)
            if session.ready or session.requested_at + KEEPALIVE_SECONDS <= now:
                _respond(self, session, now)
        return 0

    def _session_for(self, peer, request):
        """The session that the fetch continues or begins, unless it is stale or out of sequence."""
        cdef _Session session = self._sessions.get(request.follower)
        if session is not None:
            ours = (session.node_epoch, session.number, session.requests)
            theirs = (request.node_epoch, request.session, request.sequence)
            if theirs <= ours:
                return session if theirs == ours else None
        if request.sequence > 0 or request.follower.node not in self._context.view.nodes:
            lost = FetchResponse(0, opening=encode_reply_opening(request.session, SESSION_LOST))
            self._context.effects.append(SendPeerResponse(peer, lost))
            return None
        if session is not None:
            self._end(session)
        session = self._sessions[request.follower] = _Session(request)
        return session

    def _add_place(self, _Session session, partition):
        cdef _Place place = _Place.__new__(_Place)
        place.session, place.position = session, FetchPosition((partition, 0, 0, None))
        session.places[partition] = place
        self._watchers[partition] = (*self._watchers.get(partition, ()), place)
        return place

    def _end(self, _Session session):
        del self._sessions[session.follower]
        session.is_requested = False
        for partition, place in session.places.items():
            others = tuple([each for each in self._watchers.pop(partition) if each is not place])
            if others:
                self._watchers[partition] = others

    def _apply_throttle(self, _Session session, now):
        """Hold back the new replicas that have had their share, and limit the others' reads."""
        cdef _Place place
        for place in list(session.ready):
            leader = self._context.roles.get(place.position.partition)
            if isinstance(leader, BaseLeader):
                allowance = self._throttle.allowance_bytes(leader, session.node_id, now)
                place.position.max_bytes = allowance or 0
                if allowance == 0:
                    session.throttled[place] = session.ready.pop(place)

    def _finish(self, _Session session, list reads):
        cdef PartitionRead read
        cdef int64_t size_bytes = 0
        session.filling = False
        for read in reads:
            size_bytes += read.opening.size
            if read.position.max_bytes:
                self._throttle.charge(read.position.partition, session.node_id, read.opening.size)
        self._context.metrics.replication_bytes_out += size_bytes
        self.due[session] = None


cdef BaseLeader _leader_for(BaseContext context, _Place place):
    """Every fetch is checked against the current leader epoch (KIP-320)."""
    role = context.roles.get(place.position.partition)
    if isinstance(role, BaseLeader):
        if (<BaseLeader>role).leader_epoch == place.position.wire.leader_epoch:
            return <BaseLeader>role
    return None


cdef int _check(FollowerSessions sessions, _Place place) except -1:
    """Tell the leader how far its follower has come, and see whether it has anything to send."""
    cdef BaseLeader leader = _leader_for(sessions._context, place)
    if leader is None:
        return 0
    cdef _Session session = place.session
    cdef FollowerPosition reported = FollowerPosition(
        place.position.wire, place.cleaned_offset, place.deleted_below
    )
    leader.record_fetch(session.node_id, session.node_epoch, &reported)
    if (
        reported.position.offset != end_offset(leader.log)
        or leader.find_divergence(&reported.position) is not None
    ):
        session.ready[place] = None
        sessions.due[session] = None
    else:
        session.new_watermarks[place] = None
    return 0


cdef int _respond(FollowerSessions sessions, _Session session, double now) except -1:
    cdef BaseContext context = sessions._context
    cdef FetchResponse response = FetchResponse(
        session.budget_bytes,
        partial(sessions._finish, session),
        encode_reply_opening(session.number, session.replies),
    )
    cdef _Place place
    cdef BaseLeader leader
    session.budget_bytes = min(2 * session.budget_bytes, MAX_FETCH_BYTES)
    for place in list(session.ready):
        leader = _leader_for(context, place)
        if leader is not None:
            if not _add_next_step(response, leader, place.position):
                break
            response.add_ages(place.position, context.now_ms())
            place.is_waiting = False
            session.throttled.pop(place, None)
        del session.ready[place]
    if session.watermarks_sent_at + KEEPALIVE_SECONDS <= now:
        session.watermarks_sent_at = now
        for place in session.new_watermarks:
            # A position that is ready may be one that diverges, and must learn nothing from ours.
            if place.is_waiting and place not in session.ready and place not in session.throttled:
                leader = _leader_for(context, place)
                if leader is not None:
                    response.add_watermark(place.position, leader.log)
        session.new_watermarks.clear()
    session.replies += 1
    session.is_requested, session.filling = False, True
    context.effects.append(SendPeerResponse(session.peer, response))
    return 0


cdef bint _add_next_step(
    FetchResponse response, BaseLeader leader, FetchPosition position
) except -1:
    """Add what the follower must do next. False if the response has no room for it."""
    cdef BaseLog log = leader.log
    if position.wire.offset < (<BaseSegment>log._state.segments[0]).base_offset:
        try:
            response.add_notice(position, Expired(log.base_offset, log.origin()))
        except Error as error:
            response.add_notice(position, Refused(Failure.of(error)))
            leader.read_failed(error)
        return True
    diverged = leader.find_divergence(&position.wire)
    if diverged is None and position.wire.offset <= end_offset(log):
        return response.add_records(leader, position, end_offset(log))
    response.add_notice(position, diverged or Diverged(None, 0))
    return True
