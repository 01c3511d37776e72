"""What one connection makes libzmq hold, from the kernel's counts and the channel's.

`listening.py` sets the bounds. It measures every connection in one turn, so this is compiled.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from mq.transport.channel cimport Traffic

from mq.transport.channel import tcp_counts

cpdef enum:
    NEGLIGIBLE_BYTES = 64 << 10

cdef enum:
    HANDSHAKE_BYTES = 1024


@cython.final
cdef class ConnectionUsage:
    cdef readonly int fd
    cdef readonly int64_t undelivered_bytes, growth_bytes, unread_bytes
    cdef readonly double delivered_at, advanced_at, drained_at
    cdef readonly bint is_charged
    cdef Traffic traffic
    cdef int64_t read_bytes, acked_bytes, messages  # as of the last sweep
    cdef int64_t advanced_bytes

    # The unexplained memory before its growth, and the most that was explained during it.
    cdef int64_t base_bytes, most_explained_bytes

    def __cinit__(self, int fd, Traffic traffic not None, double now):
        self.fd, self.traffic, self.delivered_at = fd, traffic, now
        self.advanced_at = self.drained_at = INFINITY

    @property
    def unfinished_bytes(self):
        return max(self.undelivered_bytes, self.growth_bytes)

    @property
    def has_delivered(self):
        return self.traffic.messages != self.messages

    def measure(self, double now):
        cdef Traffic traffic = self.traffic
        cdef int64_t read, acked, added
        counts = tcp_counts(self.fd)
        if counts is None:
            self.undelivered_bytes = self.growth_bytes = self.unread_bytes = 0
            return 0
        read, acked, is_sending = counts
        # Handshakes and pings pass the channel by. Whatever it is behind, it catches up here.
        traffic.received_bytes = min(traffic.received_bytes, read)
        traffic.sent_bytes = max(traffic.sent_bytes, acked)
        self.undelivered_bytes = read - traffic.received_bytes
        self.unread_bytes = traffic.sent_bytes - acked if is_sending else 0
        if acked != self.acked_bytes or not self.unread_bytes:
            self.drained_at = now
        if read - self.advanced_bytes >= NEGLIGIBLE_BYTES:
            self.advanced_bytes, self.advanced_at = read, now
        added = read - self.read_bytes
        if traffic.messages != self.messages or self.undelivered_bytes <= HANDSHAKE_BYTES:
            self.delivered_at = self.advanced_at = now
            self.growth_bytes, self.is_charged, added = 0, False, 0
        self.read_bytes, self.acked_bytes, self.messages = read, acked, traffic.messages
        return added

    def charge_growth(
        self, int64_t share, int64_t unexplained_before, int64_t memory, int64_t explained
    ):
        if not self.is_charged:
            self.is_charged = True
            self.base_bytes, self.most_explained_bytes = unexplained_before, 0
        self.most_explained_bytes = max(self.most_explained_bytes, explained)
        cdef int64_t unexplained = memory - self.most_explained_bytes - self.base_bytes
        self.growth_bytes = max(min(self.growth_bytes + share, unexplained), 0)
