"""How long a loop's turns take, and why the long ones do.

A turn lasts from the return of one poll to the call of the next, and whatever arrives meanwhile
waits. One longer than `STALL_SECONDS` is a stall, whose time is divided among its causes.
"""

cimport cython
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID

import gc

from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, STALL_SECONDS, Latencies, TurnTimes

cdef enum:
    MOST_BUCKETS = 32

# Reading a thread's CPU time is a system call, so turns that begin this close share a reading.
cdef double CPU_READING_SECONDS = 0.0005

cdef double stall_seconds = STALL_SECONDS
cdef double[MOST_BUCKETS] bounds
cdef int bound_count = len(LATENCY_BOUNDS_SECONDS)
assert bound_count < MOST_BUCKETS
for _number, _bound in enumerate(LATENCY_BOUNDS_SECONDS):
    bounds[_number] = _bound

# A process has one loop, and these are its totals.
cdef int64_t[MOST_BUCKETS] counts
cdef double total_seconds = 0
cdef double gil_seconds = 0, gc_seconds = 0, off_cpu_seconds = 0, work_seconds = 0

# A collection holds the GIL, so it stops the loop on whichever thread it runs.
cdef double collected_seconds = 0, collecting_since = 0


def turn_times():
    return TurnTimes(
        Latencies([counts[number] for number in range(bound_count + 1)], total_seconds),
        {"gil": gil_seconds, "gc": gc_seconds, "off_cpu": off_cpu_seconds, "work": work_seconds},
    )


def _time_collection(phase, info):
    global collected_seconds, collecting_since
    if phase == "start":
        collecting_since = seconds_on(CLOCK_THREAD_CPUTIME_ID)
    else:
        collected_seconds += seconds_on(CLOCK_THREAD_CPUTIME_ID) - collecting_since


@cython.final
cdef class TurnTimer:
    def __cinit__(self):
        if _time_collection not in gc.callbacks:
            gc.callbacks.append(_time_collection)

    cdef void start(self, double woken_at) noexcept:
        """The poll returned at `woken_at`, and the thread now has the GIL again."""
        self.woken_at, self.started_at = woken_at, seconds_on(CLOCK_MONOTONIC)
        self.collected_before = collected_seconds
        if self.started_at - self.cpu_read_at > CPU_READING_SECONDS:
            self.cpu_before = seconds_on(CLOCK_THREAD_CPUTIME_ID)
            self.cpu_read_at = self.started_at

    cdef void stop(self) noexcept:
        global total_seconds
        if not self.woken_at:
            return
        cdef double now = seconds_on(CLOCK_MONOTONIC)
        cdef double seconds = now - self.woken_at
        cdef int bucket = 0
        while bucket < bound_count and seconds > bounds[bucket]:
            bucket += 1
        counts[bucket] += 1
        total_seconds += seconds
        if seconds > stall_seconds:
            self._explain_stall(now)

    cdef void _explain_stall(self, double now) noexcept:
        global gil_seconds, gc_seconds, off_cpu_seconds, work_seconds
        cdef double seconds = now - self.started_at
        cdef double collecting = min(collected_seconds - self.collected_before, seconds)
        cdef double on_cpu = min(seconds_on(CLOCK_THREAD_CPUTIME_ID) - self.cpu_before, seconds)
        cdef double working = max(on_cpu - collecting, 0.0)
        gil_seconds += self.started_at - self.woken_at
        gc_seconds += collecting
        work_seconds += working
        off_cpu_seconds += max(seconds - collecting - working, 0.0)
