from mq.transport.channel cimport Channel
from mq.transport.loop cimport Loop


cdef class Receiver:
    # Called with each message, which lies in the channel until the call returns.
    cdef int receive(self, Channel channel) except -1


cdef class ZmqPort:
    cdef readonly object socket
    cdef readonly Channel channel
    cdef Loop _loop
    cdef int _fd
    cdef Receiver _receiver
    cdef Py_ssize_t _messages_per_turn
    cdef bint _has_sent

    # The channel, to send on. Ask for it anew in each turn.
    cdef Channel sender(self)

    cdef int _deliver(self, Py_ssize_t most_messages, Py_ssize_t most_bytes) except -1
