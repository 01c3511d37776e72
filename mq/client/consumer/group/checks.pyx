"""What a group's member checks in every turn and every poll. `member.py` acts on what it finds."""

cimport cython
from libc.math cimport INFINITY

from mq.client.consumer.group.membership import DEPARTING

cdef double LEAST_COMMIT_INTERVAL = 0.01
cdef double SENDS_CHECK_SECONDS = 0.05
cdef double STUCK_SECONDS = 1.0
cdef double POLL_CHECK_SECONDS = 0.25


@cython.final
cdef class PollTimer:
    def __init__(self, session, OpenFetches unfinished not None, double max_poll_interval):
        self.session, self.unfinished = session, unfinished
        self.max_poll_interval, self.present_at = max_poll_interval, session.requests.now
        self.moved(self.present_at)

    def __enter__(self):
        self.begin_wait()

    def __exit__(self, *_):
        self.end_wait()

    def failed(self):
        self.moved(self.session.requests.now)
        self.is_stuck = True

    cdef void begin_wait(self) noexcept:
        self.waits += 1

    cdef end_wait(self):
        self.waits -= 1
        self.present_at = self.session.requests.now

    cdef void moved(self, double now) noexcept:
        self.is_stuck, self.moved_at = False, now
        self.polls, self.last_iterated = self.unfinished.polls, self.unfinished.last_iterated()

    cdef double advance(self, double now) noexcept:
        cdef OpenFetches unfinished = self.unfinished
        if self.polls != unfinished.polls or self.last_iterated != unfinished.last_iterated():
            self.moved(now)
        if self.waits:
            self.has_stalled = False
            return INFINITY
        self.is_stuck = self.is_stuck or now >= self.moved_at + STUCK_SECONDS
        cdef double stall_at = max(self.moved_at, self.present_at) + self.max_poll_interval
        self.has_stalled = now >= stall_at
        return min(stall_at, now + min(POLL_CHECK_SECONDS, self.max_poll_interval / 4))


cdef class MemberChecks:
    def __init__(self, session, settings, membership, committer, PollTimer poll_timer not None):
        self._session, self._settings = session, settings
        self.membership, self.committer = membership, committer
        self._poll_timer, self._unfinished = poll_timer, poll_timer.unfinished
        self.owned, self._unstarted = {}, []
        self.seen = self.versions()
        self.check_sends_at = -INFINITY
        self.commit_at = session.requests.now + settings.commit_interval

    @property
    def lost(self):
        return self.why_lost()

    @property
    def is_session_valid(self):
        return self.is_valid_at(self._session.requests.now)

    def _note_update(self):
        self.seen = self.versions()

    def advance(self):
        cdef double now = self._session.requests.now
        cdef bint is_valid = self.is_valid_at(now)
        if not is_valid or self.is_updated():
            self._unfinished.suspend()
        if not (is_valid or self.has_logged_loss):
            self.has_logged_loss = self._log_loss()
        if self.membership.state in DEPARTING:
            self._unfinished.sends.end()  # No further commit comes that a send could hold back.
            return INFINITY
        if self._resignation is not None:
            return INFINITY
        cdef double check_at = self._poll_timer.advance(now)
        if self._poll_timer.has_stalled:
            self._give_up()
            return INFINITY
        if self._unstarted:
            self.store_starts()
        if self._lacks_metadata:
            self._session.metadata.request_update()
        if now >= self.commit_at:
            self.commit_at = now + max(self._settings.commit_interval, LEAST_COMMIT_INTERVAL)
            if self._settings.commit == "after":
                self.commit_done(*self.owned.values())
        self.report()
        cdef double lapse_at = self.membership.session_valid_until if is_valid else INFINITY
        return min(check_at, lapse_at, self.commit_at, self.check_sends(now))

    cdef object why_lost(self):
        return self.membership.ended if self._resignation is None else self._resignation

    cdef bint is_updated(self) except -1:
        """Whether `next_event` has something to do."""
        cdef (int64_t, int64_t) latest = self.versions()
        return latest[0] != self.seen[0] or latest[1] != self.seen[1]

    cdef bint is_valid_at(self, double now) except -1:
        return self.why_lost() is None and now < <double>self.membership.session_valid_until

    cdef double next_outage_at(self) except? -1:
        """When the coordinator will have held the caller up for the timeout, if nothing changes."""
        cdef double timeout = self._session.timeout
        cdef double outage_at = <double>self.membership.silent_since + timeout
        if self.owned:
            outage_at = max(outage_at, <double>self.membership.session_valid_until)
        return min(outage_at, <double>self.committer.blocked_since + timeout)

    cdef (int64_t, int64_t) versions(self) except *:
        """Those of the assignment, and of the metadata if the member is waiting for that."""
        assignment = self.membership.assignment
        cdef int64_t assigned = 0 if assignment is None else assignment.version
        cdef int64_t metadata = self._session.metadata.version if self._lacks_metadata else 0
        return assigned, metadata

    cdef report(self):
        """Has a heartbeat say at once what is newly released or stuck."""
        membership = self.membership
        assignment, released = membership.assignment, membership.released
        if assignment is not None and released != assignment.version and self._has_released():
            released = assignment.version
        stuck = self._stuck() if self._poll_timer.is_stuck else ()
        if released != membership.released or stuck != membership.stuck:
            membership.report(released, stuck)

    cdef double check_sends(self, double now) except? -1:
        """Sends finish in a producer's session, which does not wake this one. So it polls them."""
        sends = self._unfinished.sends
        if not sends.holds:
            return INFINITY
        if now >= self.check_sends_at:
            self.check_sends_at = now + SENDS_CHECK_SECONDS
            if sends.failures():
                self._unfinished.suspend()
        return self.check_sends_at
