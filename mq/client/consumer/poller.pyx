"""What a poll returns, and when. `ConsumerCore` (`core.py`) adds the consumer's other calls."""

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from mq.client.consumer.buffer cimport BufferedPartition, CompletedFetch, FetchState
from mq.records.cursor cimport position_of

from mq.client.consumer.prefetcher import PREFETCH_BYTES

cdef enum:
    # A poll costs as much as a hundred records, so iteration takes several small fetches in one.
    # Nothing more is fetched in their place until the next poll.
    CHAINED_FETCHES = 256
    CHAINED_BYTES = 1 << 20


@cython.final
@cython.freelist(4)
cdef class PollRequest:
    def __init__(
        self, double timeout, most=None, double gather=0.0, retries=None, bint chained=False
    ):
        self.timeout, self.gather, self.retries, self.chained = timeout, gather, retries, chained
        self.most = 0 if most is None else min(most, <object>PY_SSIZE_T_MAX)

    cdef double deadline_from(self, double now) noexcept:
        """The first call fixes it."""
        if not self.has_begun:
            self.has_begun, self.deadline = True, now + self.timeout
        return self.deadline


@cython.final
@cython.freelist(4)
cdef class PollResult:
    pass


cdef PollResult poll_result(list cursors):
    cdef PollResult result = PollResult.__new__(PollResult)
    result.cursors = cursors
    return result


cdef class Poller:
    def __init__(
        self, session, Prefetcher fetcher not None, subscription, OpenFetches unfinished not None
    ):
        self._session, self._fetcher = session, fetcher
        self.subscription, self.unfinished = subscription, unfinished
        self.fetch_outage_raised_at = -INFINITY

    def poll(self, PollRequest request not None):
        cdef Outlook outlook
        self.unfinished.finish()
        request.gathered_at = INFINITY
        while not self.stopped:
            outlook = self.look(request, self._session.requests.now, self._ensure_assigned())
            if outlook == READY:
                fetches = self.fetches_for(request)
                return poll_result(self.unfinished.open(fetches, None, not request.most, INFINITY))
            if outlook != WAITING:
                return poll_result([]) if outlook == TIMED_OUT else None
            yield request.wake_at
        return None

    cpdef _refresh_subscription(self):
        metadata = self._session.metadata
        if metadata.latest is not self.seen_metadata or metadata.version != self.seen_version:
            self.seen_metadata, self.seen_version = metadata.latest, metadata.version
            self.subscription.refresh()

    cpdef _check_subscription(self):
        self._refresh_subscription()
        if self.subscription.lacks_topics:
            self.subscription.check()

    cdef Outlook look(self, PollRequest request, double now, bint is_assigned) except *:
        """One step of the wait for a first record, and then for a list to fill."""
        cdef Prefetcher fetcher = self._fetcher
        cdef double deadline = request.deadline_from(now), timeout = self._session.timeout
        fetcher.start()
        fetcher.retire()
        if fetcher.failed and (failure := fetcher.take_failure()):
            raise failure
        # A lasting outage is raised by each empty poll, and now and then between records.
        cdef double outage_at = fetcher.unserved_since() + timeout
        cdef double due = max(outage_at, self.fetch_outage_raised_at + timeout)
        if now >= (outage_at if now >= deadline and not fetcher.ready else due):
            self.fetch_outage_raised_at = now
            raise self._explain(fetcher.longest_unserved())
        if fetcher.ready:
            deadline = request.gathered_at = min(request.gathered_at, now + request.gather)
            if now >= deadline or self.has_gathered(request.most or 1):
                return READY
        else:
            self.raise_if_stalled(now, deadline == INFINITY)
            if is_assigned and fetcher.ends and fetcher.has_ended():
                return ENDED
            if now >= deadline:
                if not is_assigned and (outage := self._session.metadata.lasting_outage(timeout)):
                    raise outage
                return TIMED_OUT
        # The fetcher may begin to wait for a leader after this step, so look again by then.
        request.wake_at = min(deadline, due, now + timeout)
        return WAITING

    cdef list fetches_for(self, PollRequest request):
        cdef list ready = self._fetcher.ready
        if request.most:
            return ready[:]
        cdef Py_ssize_t most = min(len(ready), CHAINED_FETCHES if request.chained else 1)
        cdef Py_ssize_t count = 0, size = 0
        while count < most and size < CHAINED_BYTES:
            size += (<CompletedFetch>ready[count]).cursor.batches.size
            count += 1
        return ready[:count]

    cdef bint has_gathered(self, Py_ssize_t wanted) except -1:
        cdef CompletedFetch fetched
        cdef BufferedPartition partition
        cdef int64_t count = 0
        if self._fetcher.ready_bytes >= PREFETCH_BYTES or self._fetcher.failed:
            return True
        for fetched in self._fetcher.ready:
            count += fetched.next_offset - position_of(fetched.cursor)
            if count >= wanted:
                return True
        for partition in self._fetcher.partitions.values():
            if partition.state() in (FetchState.LOCATING, FetchState.FETCHING):
                return False
        return True

    cdef raise_if_stalled(self, double now, bint may_wait_for_ever):
        """Raises if key order has held records back for the timeout.

        A paused parent is no error if the poll has a timeout, since the user can then resume it.
        """
        key_order = self._fetcher.key_order
        if not key_order.stalls:
            return
        stall = key_order.longest_stall()
        if not (may_wait_for_ever or stall.error.retriable):
            return
        if now >= max(stall.since, self.fetch_outage_raised_at) + self._session.timeout:
            self.fetch_outage_raised_at = now
            raise stall.error
