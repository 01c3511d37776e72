from mq.replica.fetch_response cimport FetchPosition, FetchResponse
from mq.replica.turn cimport BaseContext


cdef class ConsumerSession:
    cdef bytes client
    cdef object number, pending
    cdef bint committed
    cdef public object new_response
    cdef public bint waits_past_end
    cdef readonly dict positions
    cdef object fetches
    # The partitions that may have records or an error. One that is served goes to the back.
    cdef dict ready
    # The ready partitions that were added or woken since the last response was planned.
    cdef dict changed
    # A response is being read. Until it is, nobody knows where the next one begins.
    cdef bint filling
    cdef double planned_at, idle_since


cdef class FetchRequests:
    cdef BaseContext _context
    cdef object _replicas
    cdef dict _sessions
    cdef dict _watchers  # for each partition, the sessions that have a position in it
    cdef dict due  # the sessions that `respond` must look at

    cpdef wake(self, partition)
    cdef int respond(self) except -1
    cdef int _respond(self, ConsumerSession session) except -1
    cdef FetchResponse _plan(self, ConsumerSession session, max_bytes)
    cdef object _notice_for(self, ConsumerSession session, FetchPosition position, rights)
