"""What a poll may return in a group, by commit mode. `core.py` adds the other calls.

A poll returns records only while the member's session is certainly valid, and only once the commits
that must precede them are acknowledged.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t

from mq.client.consumer.buffer cimport CompletedFetch
from mq.client.consumer.group.checks cimport MemberChecks, PollTimer
from mq.client.consumer.poller cimport Outlook, Poller, PollRequest, PollResult, poll_result
from mq.records.cursor cimport position_of

from mq.client.consumer.group.committer import CommitWindow
from mq.protocol.errors import ClientClosed

SENDS_CHECK_SECONDS = 0.005


cdef class GroupPoller(Poller):
    cdef public MemberChecks member
    cdef readonly PollTimer _poll_timer
    cdef public object _transactional
    cdef public double _sends_failed_at
    cdef public bint _is_closing, _has_failed
    cdef object commit_window
    cdef bint commits_before, commits_after
    cdef double outage_raised_at

    def _prepare(self, settings):
        self._poll_timer = PollTimer(self._session, self.unfinished, settings.max_poll_interval)
        self.commits_before = settings.commit == "before"
        self.commits_after = settings.commit == "after"
        self.commit_window = CommitWindow()
        self._sends_failed_at, self.outage_raised_at = INFINITY, -INFINITY

    def poll(self, PollRequest request not None):
        cdef MemberChecks member
        cdef Outlook outlook
        cdef double now, deadline
        self._transactional.must_poll = False
        self._finish()
        request.gathered_at = INFINITY
        self._poll_timer.begin_wait()
        try:
            while not self.stopped:
                now = self._session.requests.now
                deadline = request.deadline_from(now)
                if self.awaits_sends():
                    if now >= deadline:
                        return poll_result([])
                    request.gathered_at = INFINITY
                    yield now + SENDS_CHECK_SECONDS
                    continue
                if (event := self._next_event()) is not None:
                    return event
                member = self._joined()
                request.wake_at, outlook = deadline, Outlook.TIMED_OUT
                if member.is_valid_at(now) and member.membership.assignment is not None:
                    self._check_subscription()
                    outlook = self.look(request, now, True)
                if outlook != Outlook.WAITING:
                    request.gathered_at = INFINITY
                    if outlook == Outlook.READY:
                        if (result := self.try_to_return(member, request, now)) is not None:
                            return result
                    elif outlook == Outlook.ENDED and self._may_end(member):
                        break
                    if now >= deadline:
                        if now >= member.next_outage_at():
                            raise member.membership.outage()
                        return poll_result([])
                yield min(request.wake_at, self._check_outage(member))
        finally:
            self._poll_timer.end_wait()
        if self.member is not None:
            self.member.poison_search.conclude()
        return None

    def advance(self):
        self._refresh_subscription()
        return INFINITY if self.member is None else self.member.advance()

    cpdef MemberChecks _joined(self):
        if self.member is None:
            self.member = self._new_member()
        return self.member

    cpdef double _check_outage(self, MemberChecks member) except? -1:
        cdef double now = self._session.requests.now, timeout = self._session.timeout
        cdef double due = max(member.next_outage_at(), self.outage_raised_at + timeout)
        if now >= due:
            self.outage_raised_at = now
            raise member.membership.outage()
        return due

    cpdef _finish(self):
        cdef double now = self._session.requests.now
        self.unfinished.finish()
        self.unfinished.iterated_partition, self._has_failed = None, False
        if self.commits_before:
            self.commit_window.close(now)
        if self.member is not None and self.member.poison_search.has_begun:
            self.member.poison_search.conclude()
        self._poll_timer.moved(now)

    cpdef _next_event(self):
        if self._is_closing:
            raise ClientClosed("This client is closed. Make a new one.")
        cdef MemberChecks member = self._joined()
        if (lost := member.why_lost()) is not None:
            return self._replace(member, lost)
        return member.next_event() if member.is_updated() else None

    cdef bint awaits_sends(self) except -1:
        """Whether the poll must first wait for pending sends. It raises for one that failed."""
        cdef MemberChecks member = self.member
        if member is None or member.why_lost() is not None or self._is_closing:
            return False
        sends = self.unfinished.sends
        if not sends.holds:
            self._sends_failed_at = INFINITY
            return False
        if failure := self._rewind_to_failed_sends(member):
            raise failure
        if self._sends_failed_at < INFINITY:  # The grace is not over.
            return True
        return member.is_updated() and member.must_release and sends.is_pending()

    cdef PollResult try_to_return(self, MemberChecks member, PollRequest request, double now):
        """Opens the fetches that are ready, unless a commit has to be durable first."""
        cdef CompletedFetch fetched
        cdef list owned = [], limits = None
        cdef bint may_blame = self.commits_after and request.retries is not None
        request.gather = 0.0
        request.chained &= not self.commits_before
        cdef list fetches = self.fetches_for(request)
        for fetched in fetches:
            each = member.owned[fetched.partition.id]
            if each.is_refused:
                return None
            owned.append(each)
        if may_blame:
            del fetches[_unsuspected(owned) or 1 :]
        fetched = fetches[0]
        cdef int64_t first = position_of(fetched.cursor)
        plan = None
        if self.commits_before:
            if first >= (owned[0].offset or 0):
                self._commit_ahead(member, request.most or self.commit_window.size)
            limits = [each.offset or 0 for each in owned]
        elif may_blame:
            plan = member.poison_search.plan(owned[0], fetched, request.retries)
            limits = [plan.limit] + [INT64_MAX] * (len(fetches) - 1)
        if not member.committer.is_clear:
            return None
        if self.commits_before:
            self.commit_window.open(now, min(limits[0], fetched.next_offset) - first)
        cdef double valid_until = member.membership.session_valid_until
        self.unfinished.iterated_partition = fetched.partition
        cdef PollResult result = poll_result(
            self.unfinished.open(fetches, limits, not request.most, valid_until)
        )
        if plan is not None:
            result.attempts, result.is_fatal = plan.attempts, plan.is_fatal
        return result


cdef Py_ssize_t _unsuspected(list owned) except -1:
    """How many come before the first whose owner vanished. That one's fetches go one by one."""
    cdef Py_ssize_t count = 0
    while count < len(owned) and not owned[count].is_abandoned:
        count += 1
    return count
