from libc.stdint cimport uint8_t

from mq.protocol.wire cimport Header
from mq.replica.replication.fetcher cimport ReplicaFetcher
from mq.replica.replication.follower_sessions cimport FollowerSessions
from mq.replica.requests.fetch cimport FetchRequests
from mq.replica.requests.produce cimport ProduceRequests
from mq.replica.turn cimport BaseContext


cdef class BaseHost:
    cdef public BaseContext _context
    cdef public ProduceRequests _produces
    cdef public FetchRequests _fetches
    cdef public FollowerSessions _follower_sessions
    cdef public ReplicaFetcher _fetcher
    cdef public dict _active
    cdef public bint _is_settled, _is_stopped

    cdef int serve(self, bytes client, Header header, uint8_t* body, Py_ssize_t size) except -1
    cdef list finish_turn(self)
    cdef int _wake_watchers(self) except -1
