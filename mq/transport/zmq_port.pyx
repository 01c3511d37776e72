"""A ZeroMQ socket on a loop."""

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX

cdef enum:
    # What a turn takes from one socket, so that the loop's other work does not wait long.
    BYTES_PER_TURN = 1 << 20
    MESSAGES_PER_TURN = 1024
    CALLBACKS_PER_TURN = 32


cdef class Receiver:
    cdef int receive(self, Channel channel) except -1:
        raise NotImplementedError


@cython.final
cdef class _CallbackReceiver(Receiver):
    cdef object callback

    def __cinit__(self, callback):
        self.callback = callback

    cdef int receive(self, Channel channel) except -1:
        self.callback(channel.take_frames())
        return 0


cdef class ZmqPort:
    def __init__(self, Loop loop not None, socket, receive):
        self.socket = socket
        self.channel = Channel(socket)
        self._loop = loop
        self._fd = socket.fileno()
        if isinstance(receive, Receiver):
            self._receiver, self._messages_per_turn = receive, MESSAGES_PER_TURN
        else:
            self._receiver, self._messages_per_turn = _CallbackReceiver(receive), CALLBACKS_PER_TURN
        loop.watch(self._fd, self._on_ready)
        loop.soon(self._on_ready)

    cdef Channel sender(self):
        if not self._has_sent:
            self._has_sent = True
            self._loop.at_end(self._look_again)
        return self.channel

    def send(self, *frames):
        return self.sender().send(frames)

    def drain(self, Py_ssize_t messages):
        self._deliver(messages, PY_SSIZE_T_MAX)

    def close(self):
        self._loop.unwatch(self._fd)
        self.channel.close()

    def _look_again(self):
        """The descriptor is edge-triggered, and a send can swallow the edge of a message."""
        self._has_sent = False
        if self.channel.has_message():
            self._loop.soon(self._on_ready)

    def _on_ready(self):
        self._deliver(self._messages_per_turn, BYTES_PER_TURN)

    cdef int _deliver(self, Py_ssize_t most_messages, Py_ssize_t most_bytes) except -1:
        cdef Channel channel = self.channel
        while most_messages > 0 and most_bytes > 0:
            if not channel.advance():
                return 0
            most_messages -= 1
            most_bytes -= channel.message_bytes
            self._receiver.receive(channel)
        self._loop.soon(self._on_ready)
        return 0
