cimport cython

from mq.client.consumer.open_fetches cimport OpenFetches
from mq.client.consumer.prefetcher cimport Prefetcher
from mq.client.runtime.session cimport Session


cdef enum Outlook:
    WAITING  # until the request's `wake_at`, or an event
    READY
    TIMED_OUT
    ENDED


@cython.final
cdef class PollRequest:
    cdef double timeout, gather
    cdef Py_ssize_t most  # 0 for records one by one
    cdef object retries
    cdef bint chained, has_begun
    cdef double deadline, gathered_at, wake_at

    cdef double deadline_from(self, double now) noexcept


@cython.final
cdef class PollResult:
    cdef readonly list cursors
    cdef readonly Py_ssize_t attempts
    cdef readonly bint is_fatal


cdef PollResult poll_result(list cursors)


cdef class Poller:
    cdef public bint stopped
    cdef readonly OpenFetches unfinished
    cdef readonly Prefetcher _fetcher
    cdef readonly Session _session
    cdef readonly object subscription
    cdef double fetch_outage_raised_at
    cdef object seen_metadata, seen_version

    cpdef _refresh_subscription(self)
    cpdef _check_subscription(self)
    cdef Outlook look(self, PollRequest request, double now, bint is_assigned) except *
    cdef list fetches_for(self, PollRequest request)
    cdef bint has_gathered(self, Py_ssize_t wanted) except -1
    cdef raise_if_stalled(self, double now, bint may_wait_for_ever)
