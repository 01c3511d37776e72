from mq.replica.turn cimport BaseContext


cdef class FollowerSessions:
    cdef BaseContext _context
    cdef object _throttle
    cdef dict _sessions
    cdef dict _watchers  # for each partition, the places that sessions have in it
    cdef dict due

    cpdef wake(self, partition)
    cdef int respond(self) except -1
