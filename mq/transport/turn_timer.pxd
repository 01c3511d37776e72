cimport cython
from libc.stdint cimport int64_t
from posix.time cimport clock_gettime, timespec
from posix.types cimport clockid_t

cdef enum:
    MOST_BUCKETS = 16


cdef inline double seconds_on(clockid_t clock) noexcept nogil:
    cdef timespec reading
    clock_gettime(clock, &reading)
    return reading.tv_sec + reading.tv_nsec * 1e-9


@cython.final
cdef class TurnTimer:
    cdef int64_t[MOST_BUCKETS] counts
    cdef double seconds
    cdef double gil_seconds, gc_seconds, off_cpu_seconds, work_seconds  # of the stalls

    # The turn that is running.
    cdef double woken_at, started_at, collected_before
    cdef double cpu_before, cpu_read_at

    cdef void start(self, double woken_at) noexcept
    cdef void stop(self) noexcept
    cdef void _explain_stall(self, double now) noexcept
