"""Whole messages to and from a ZeroMQ socket, in one call that never blocks.

It calls the libzmq that pyzmq has loaded. pyzmq itself takes a Python call for each frame and
each option, gives up the GIL in every one, and wakes a thread for each frame that it did not copy.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EAGAIN, EHOSTUNREACH, EINTR, errno
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy

from mq.transport.libzmq cimport DONTWAIT, EVENTS, POLLIN, SNDMORE, SRCFD, Library, load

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
    USUAL_FRAMES = 64  # a channel keeps room for so many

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
cdef class _Frame:
    """A large frame that has been received, where ZeroMQ put it."""

    cdef Message message

    def __cinit__(self):
        lib.init(&self.message)

    def __dealloc__(self):
        lib.close(&self.message)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, lib.data(&self.message), lib.size(&self.message), 0, flags)


def tcp_counts(int fd):
    cdef int64_t read, acked
    cdef int is_sending
    if not read_tcp_counts(fd, &read, &acked, &is_sending):
        return None
    return read, acked, is_sending != 0


@cython.final
cdef class Traffic:
    def __cinit__(self):
        self.peer = b""


@cython.final
cdef class Channel:
    def __cinit__(self, socket):
        self.socket, self.handle = socket, <void*><size_t>socket.underlying

    def __dealloc__(self):
        self._drop_frames()
        free(self.frames)

    def close(self):
        self.handle = NULL
        self.socket.close()

    # Receiving.

    cpdef list receive(self):
        if not self.advance():
            return None
        frames = self.take_frames()
        self._drop_frames()
        return frames

    cpdef bint has_message(self) except -1:
        cdef int events = 0
        cdef size_t size = sizeof(events)
        while self.handle != NULL and lib.getsockopt(self.handle, EVENTS, &events, &size) < 0:
            if errno != EINTR:
                raise zmq.ZMQError(errno)
        return events & POLLIN

    cdef bint advance(self) except -1:
        cdef Message* frame
        release_sent()
        self._drop_frames()
        while self.handle != NULL:
            if self.frame_count == self.frame_capacity:
                self._make_room()
            frame = &self.frames[self.frame_count]
            lib.init(frame)
            if lib.recv(frame, self.handle, DONTWAIT) >= 0:
                self.frame_count += 1
                self.message_bytes += lib.size(frame)
                if not lib.more(frame):
                    if self.traffic_by_fd is not None:
                        self._count_received()
                    return True
            elif errno == EAGAIN:
                break
            elif errno != EINTR:
                raise zmq.ZMQError(errno)
        return False

    cdef uint8_t* frame_data(self, Py_ssize_t number) noexcept:
        return <uint8_t*>lib.data(&self.frames[number]) if number < self.frame_count else NULL

    cdef Py_ssize_t frame_size(self, Py_ssize_t number) noexcept:
        """A frame that the message lacks is empty."""
        return lib.size(&self.frames[number]) if number < self.frame_count else 0

    cdef bytes copy_frame(self, Py_ssize_t number):
        return PyBytes_FromStringAndSize(<char*>self.frame_data(number), self.frame_size(number))

    cdef list take_frames(self):
        cdef list frames = []
        cdef _Frame large
        cdef Py_ssize_t number
        for number in range(self.frame_count):
            if self.frame_size(number) < LARGE_FRAME_BYTES:
                frames.append(self.copy_frame(number))
            else:
                large = _Frame.__new__(_Frame)
                lib.move(&large.message, &self.frames[number])
                frames.append(memoryview(large))
        return frames

    cdef const char* user_id(self) noexcept:
        cdef const char* text = NULL
        if self.frame_count:
            text = lib.gets(&self.frames[self.frame_count - 1], b"User-Id")
        return <const char*>b"" if text == NULL else text

    cdef int _make_room(self) except -1:
        cdef Py_ssize_t capacity = max(2 * self.frame_capacity, <Py_ssize_t>USUAL_FRAMES)
        cdef Message* frames = <Message*>realloc(self.frames, capacity * sizeof(Message))
        if frames == NULL:
            raise MemoryError
        self.frames, self.frame_capacity = frames, capacity
        return 0

    cdef void _drop_frames(self) noexcept:
        cdef Py_ssize_t number
        for number in range(self.frame_count):
            lib.close(&self.frames[number])
        self.frame_count = self.message_bytes = 0
        if self.frame_capacity > USUAL_FRAMES:
            free(self.frames)
            self.frames, self.frame_capacity = NULL, 0

    # Sending.

    cpdef bint send(self, frames) except -1:
        cdef Py_ssize_t following = len(frames)
        release_sent()
        for frame in frames:
            following -= 1
            if not self.send_frame(frame, following > 0):
                return False
        return True

    cdef bint send_frame(self, object frame, bint more) except -1:
        cdef Message message
        _fill(&message, frame)
        return self._send(&message, more)

    cdef bint send_copy(self, const void* data, Py_ssize_t size, bint more) except -1:
        cdef Message message
        if lib.init_size(&message, size) != 0:
            raise MemoryError
        memcpy(lib.data(&message), data, size)
        return self._send(&message, more)

    cdef bint _send(self, Message* message, bint more) except -1:
        cdef Py_ssize_t size = lib.size(message)
        cdef bint is_first = not self.is_sending
        cdef int error
        if is_first and self.traffic_by_peer is not None:
            self.recipient = self.traffic_by_peer.get((<char*>lib.data(message))[:size])
        self.is_sending = False
        while lib.send(message, self.handle, DONTWAIT | (SNDMORE if more else 0)) < 0:
            error = errno
            if error != EINTR:
                lib.close(message)
                if error == EAGAIN or error == EHOSTUNREACH:
                    return False
                raise zmq.ZMQError(error)
        self.is_sending = more
        if not is_first and self.recipient is not None:
            self.recipient.sent_bytes += self._wire_bytes(size)
        return True

    # Counting. The first frame of a ROUTER's message names the peer, and does not travel.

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

    cdef int64_t _wire_bytes(self, Py_ssize_t size) noexcept:
        size += self.wrapping_bytes
        return size + (2 if size < 256 else 9)

    cdef int _count_received(self) except -1:
        cdef Py_ssize_t number, size = self.frame_size(0)
        self.fd = lib.get(&self.frames[self.frame_count - 1], SRCFD)
        cdef Traffic traffic = self.traffic(self.fd)
        traffic.messages += 1
        traffic.received_bytes += ALLOWANCE_BYTES
        for number in range(1, self.frame_count):
            traffic.received_bytes += self._wire_bytes(self.frame_size(number))
        if len(traffic.peer) != size or memcmp(<char*>traffic.peer, self.frame_data(0), size):
            self._forget_peer(traffic)
            traffic.peer = self.copy_frame(0)
            self.traffic_by_peer[traffic.peer] = traffic
        return 0
