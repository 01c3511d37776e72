cimport cython
from libc.stdint cimport int64_t

from mq.client.consumer.open_fetches cimport OpenFetches
from mq.client.runtime.session cimport Session


@cython.final
cdef class PollTimer:
    cdef readonly bint is_stuck
    cdef bint has_stalled
    cdef Session session
    cdef OpenFetches unfinished
    cdef double max_poll_interval, moved_at, present_at
    cdef int64_t polls, last_iterated  # the user's progress at `moved_at`
    cdef int waits

    cdef void begin_wait(self) noexcept
    cdef end_wait(self)
    cdef void moved(self, double now) noexcept
    cdef double advance(self, double now) noexcept


cdef class MemberChecks:
    cdef readonly object membership, committer
    cdef readonly dict owned
    cdef readonly Session _session
    cdef readonly object _settings
    cdef readonly OpenFetches _unfinished
    cdef readonly PollTimer _poll_timer
    cdef public object _resignation
    cdef public list _unstarted
    cdef public bint _lacks_metadata
    cdef bint has_logged_loss
    cdef (int64_t, int64_t) seen
    cdef double check_sends_at, commit_at

    cdef object why_lost(self)
    cdef bint is_updated(self) except -1
    cdef bint is_valid_at(self, double now) except -1
    cdef double next_outage_at(self) except? -1
    cdef (int64_t, int64_t) versions(self) except *
    cdef report(self)
    cdef double check_sends(self, double now) except? -1
