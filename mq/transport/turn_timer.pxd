cimport cython
from posix.time cimport clock_gettime, timespec
from posix.types cimport clockid_t


cdef inline double seconds_on(clockid_t clock) noexcept nogil:
    cdef timespec reading
    clock_gettime(clock, &reading)
    return reading.tv_sec + reading.tv_nsec * 1e-9


@cython.final
cdef class TurnTimer:
    cdef double woken_at, started_at, collected_before
    cdef double cpu_before, cpu_read_at

    cdef void start(self, double woken_at) noexcept
    cdef void stop(self) noexcept
    cdef void _explain_stall(self, double now) noexcept
