from mq.replica.follower cimport Follower
from mq.replica.turn cimport BaseContext


cdef class ReplicaFetcher:
    cdef BaseContext _context
    cdef dict _sessions, _session_of, due
    cdef object _numbers

    cpdef follow(self, partition, Follower follower)
    cdef int send_fetches(self) except -1
