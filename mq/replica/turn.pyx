"""What the compiled parts of a shard's core share within one turn: the time, and what has moved."""

from mq.protocol import stats

cdef enum:
    MAX_BOUNDS = 32

cdef double[MAX_BOUNDS] latency_bounds
cdef Py_ssize_t bound_count = len(stats.LATENCY_BOUNDS_SECONDS)
assert bound_count <= MAX_BOUNDS
for number, bound in enumerate(stats.LATENCY_BOUNDS_SECONDS):
    latency_bounds[number] = bound


cdef class BaseContext:
    def __cinit__(self):
        self.effects, self.advanced = [], []
        self.changed, self.roles = {}, {}
        self.end_turn()

    def wall_ms(self):
        return self.now_ms()

    cdef double now(self) except? -1:
        """The monotonic clock, as it was first read in this turn."""
        if self._now < 0:
            self._now = self.clock.monotonic()
        return self._now

    cdef object now_ms(self):
        if self._wall_ms is None:
            self._wall_ms = int(self.clock.time() * 1000)
            self.storage.observe_clock(self._wall_ms, int(self.clock.monotonic() * 1000))
        return self._wall_ms

    cdef void end_turn(self) noexcept:
        self._now, self._wall_ms = -1, None


cdef class Role:
    def __init__(self, BaseContext context not None, state, BaseLog log not None):
        self._context, self.state, self.log = context, state, log
        self.partition, self.leader_epoch = state.id, state.leader_epoch

    cdef int note_advance(self) except -1:
        """Its log has grown, or more of it is synced or committed. Its readers, or its leader, hear
        of that when the turn ends, so that many batches share one message."""
        if not self.is_advanced:
            self.is_advanced = True
            self._context.advanced.append(self)
        return 0

    cdef int synced(self) except -1:
        return self.note_advance()


cdef int observe(latencies, double seconds) except -1:
    cdef Py_ssize_t bucket = 0
    while bucket < bound_count and latency_bounds[bucket] < seconds:
        bucket += 1
    (<list>latencies.counts)[bucket] += 1
    latencies.total_seconds += seconds
    return 0
