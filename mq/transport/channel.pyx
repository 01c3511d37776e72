"""Whole messages to and from a ZeroMQ socket, in one call that never blocks.

It calls the libzmq that pyzmq has loaded. pyzmq itself takes a Python call for each frame and
each option, gives up the GIL in every one, and wakes a thread for each frame that it did not copy.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EAGAIN, EHOSTUNREACH, EINTR, errno
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from mq.transport.libzmq cimport DONTWAIT, SNDMORE, SRCFD, Library, Message, load

import os

import zmq
from zmq.backend.cython import _zmq

cdef extern from *:
    """
    #define mq_exchange(place, value) __atomic_exchange_n(place, value, __ATOMIC_ACQ_REL)
    #define mq_replace(place, expected, value) \
        __atomic_compare_exchange_n(place, expected, value, 1, __ATOMIC_RELEASE, __ATOMIC_RELAXED)
    """
    SentBuffer* exchange "mq_exchange"(SentBuffer** place, SentBuffer* value) nogil
    bint replace "mq_replace"(SentBuffer** place, SentBuffer** expected, SentBuffer* value) nogil

cdef extern from *:
    """
    #include <linux/tcp.h>
    #include <netinet/in.h>
    #include <sys/ioctl.h>
    #include <sys/socket.h>

    static int mq_tcp_counts(int fd, int64_t* read, int64_t* acked, int* is_sending) {
        struct tcp_info info = {0};
        socklen_t size = sizeof info;
        int waiting;
        /* In this order, bytes that arrive in between make the count too low, never too high. */
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) || ioctl(fd, FIONREAD, &waiting))
            return 0;
        *read = (int64_t)info.tcpi_bytes_received - waiting;
        *acked = info.tcpi_bytes_acked;
        *is_sending = info.tcpi_unacked || info.tcpi_notsent_bytes;
        return 1;
    }
    """
    bint read_tcp_counts "mq_tcp_counts"(int fd, int64_t* read, int64_t* acked, int* is_sending)

cdef enum:
    CURVE_BYTES = 33  # around each frame
    ALLOWANCE_BYTES = 64  # with each message, for a peer's pings

cpdef enum:
    LARGE_FRAME_BYTES = 32 << 10

cdef Library lib
if not load(&lib, os.fsencode(_zmq.__file__)):
    raise ImportError(f"{_zmq.__file__} is not linked to a shared libzmq. Install pyzmq's wheel.")


cdef struct SentBuffer:
    # A buffer that ZeroMQ sends from.
    Py_buffer view
    SentBuffer* next

cdef SentBuffer* returned = NULL


cdef void _on_sent(void* data, void* hint) noexcept nogil:
    """ZeroMQ calls this on its own thread, which must not wait for the GIL."""
    cdef SentBuffer* sent = <SentBuffer*>hint
    sent.next = NULL
    while not replace(&returned, &sent.next, sent):
        pass


cpdef void release_sent() noexcept:
    cdef SentBuffer* sent = exchange(&returned, NULL)
    cdef SentBuffer* done
    while sent != NULL:
        done, sent = sent, sent.next
        PyBuffer_Release(&done.view)
        free(done)


cdef int _fill(Message* message, object frame) except -1:
    """Makes a message that holds a copy of a small frame, or a reference to a large one."""
    cdef Py_buffer view
    cdef SentBuffer* sent
    PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
    if view.len >= LARGE_FRAME_BYTES:
        sent = <SentBuffer*>malloc(sizeof(SentBuffer))
        if sent != NULL and lib.init_data(message, view.buf, view.len, _on_sent, sent) == 0:
            sent.view = view
            return 0
        free(sent)
    elif lib.init_size(message, view.len) == 0:
        memcpy(lib.data(message), view.buf, view.len)
        PyBuffer_Release(&view)
        return 0
    PyBuffer_Release(&view)
    raise MemoryError


@cython.final
@cython.freelist(8)
cdef class _Frame:
    """A frame that has been received, where ZeroMQ put it."""

    cdef Message message

    def __cinit__(self):
        lib.init(&self.message)

    def __dealloc__(self):
        lib.close(&self.message)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, lib.data(&self.message), lib.size(&self.message), 0, flags)

    cdef object contents(self):
        cdef size_t size = lib.size(&self.message)
        if size >= LARGE_FRAME_BYTES:
            return memoryview(self)
        return PyBytes_FromStringAndSize(<char*>lib.data(&self.message), size)


def tcp_counts(int fd):
    cdef int64_t read, acked
    cdef int is_sending
    if not read_tcp_counts(fd, &read, &acked, &is_sending):
        return None
    return read, acked, is_sending != 0


@cython.final
cdef class Traffic:
    cdef public int64_t messages, received_bytes, sent_bytes
    cdef object peer


@cython.final
cdef class Channel:
    cdef object socket
    cdef void* handle
    cdef _Frame first  # of the message received last
    cdef dict traffic_by_fd, traffic_by_peer
    cdef size_t wrapping_bytes

    def __cinit__(self, socket):
        self.socket, self.handle = socket, <void*><size_t>socket.underlying

    def count_traffic(self):
        self.traffic_by_fd, self.traffic_by_peer = {}, {}
        self.wrapping_bytes = CURVE_BYTES if self.socket.mechanism == zmq.CURVE else 0

    cpdef Traffic traffic(self, fd):
        found = self.traffic_by_fd.get(fd)
        if found is None:
            found = self.traffic_by_fd[fd] = Traffic()
        return found

    def forget_traffic(self, fd):
        self._forget_peer(self.traffic_by_fd.pop(fd))

    cdef _forget_peer(self, Traffic traffic):
        if self.traffic_by_peer.get(traffic.peer) is traffic:
            del self.traffic_by_peer[traffic.peer]

    cdef int64_t _wire_bytes(self, frames) except -1:
        """The first frame names the peer, and does not travel."""
        cdef int64_t total = 0, size
        cdef Py_ssize_t number
        for number in range(1, len(frames)):
            size = len(frames[number]) + self.wrapping_bytes
            total += size + (2 if size < 256 else 9)
        return total

    cdef _count_received(self, list frames):
        cdef Traffic traffic = self.traffic(lib.get(&self.first.message, SRCFD))
        traffic.messages += 1
        traffic.received_bytes += self._wire_bytes(frames) + ALLOWANCE_BYTES
        if traffic.peer != frames[0]:
            self._forget_peer(traffic)
            traffic.peer = frames[0]
            self.traffic_by_peer[traffic.peer] = traffic

    def send(self, frames):
        cdef Message message
        cdef Py_ssize_t following = len(frames)
        cdef int error
        cdef Traffic traffic
        release_sent()
        for frame in frames:
            following -= 1
            _fill(&message, frame)
            while lib.send(&message, self.handle, DONTWAIT | (SNDMORE if following else 0)) < 0:
                error = errno
                if error != EINTR:
                    lib.close(&message)
                    if error == EAGAIN or error == EHOSTUNREACH:
                        return False
                    raise zmq.ZMQError(error)
        if self.traffic_by_peer:
            traffic = self.traffic_by_peer.get(frames[0])
            if traffic is not None:
                traffic.sent_bytes += self._wire_bytes(frames)
        return True

    def receive(self):
        cdef list frames = []
        cdef _Frame frame
        release_sent()
        self.first = None
        while self.handle != NULL:
            frame = _Frame.__new__(_Frame)
            if lib.recv(&frame.message, self.handle, DONTWAIT) >= 0:
                if not frames:
                    self.first = frame
                frames.append(frame.contents())
                if not lib.more(&frame.message):
                    if self.traffic_by_fd is not None:
                        self._count_received(frames)
                    return frames
            elif errno == EAGAIN:
                break
            elif errno != EINTR:
                raise zmq.ZMQError(errno)
        return None

    def user_id(self):
        if self.first is None:
            raise ValueError("no message has just been received")
        cdef const char* text = lib.gets(&self.first.message, b"User-Id")
        return "" if text == NULL else text.decode()

    def source_fd(self):
        if self.first is None:
            raise ValueError("no message has just been received")
        return lib.get(&self.first.message, SRCFD)

    def close(self):
        self.handle, self.first = NULL, None
        self.socket.close()
