cimport cython
from libc.stdint cimport int64_t, uint8_t

from mq.transport.libzmq cimport Message

cpdef enum:
    LARGE_FRAME_BYTES = 32 << 10

cpdef void release_sent() noexcept


@cython.final
cdef class Traffic:
    cdef public int64_t messages, received_bytes, sent_bytes
    cdef bytes peer


@cython.final
cdef class Channel:
    cdef object socket
    cdef void* handle

    # The message that `advance` found.
    cdef Message* frames
    cdef Py_ssize_t frame_count, frame_capacity, message_bytes
    cdef int fd  # of its connection, if traffic is counted

    cdef dict traffic_by_fd, traffic_by_peer
    cdef size_t wrapping_bytes
    cdef bint is_sending  # a message has been begun
    cdef Traffic recipient  # of that message

    # Lets go of the last message, and receives the next if there is one.
    cdef bint advance(self) except -1
    cdef uint8_t* frame_data(self, Py_ssize_t number) noexcept
    cdef Py_ssize_t frame_size(self, Py_ssize_t number) noexcept
    cdef bytes copy_frame(self, Py_ssize_t number)
    cdef list take_frames(self)  # as `receive` gives them; the large ones leave the channel
    cdef const char* user_id(self) noexcept  # what the ZAP handler called the sender, or ""

    # A message goes frame by frame. If its first is refused, send no others; no later one is.
    cdef bint send_copy(self, const void* data, Py_ssize_t size, bint more) except -1
    cdef bint send_frame(self, object frame, bint more) except -1

    cpdef bint send(self, frames) except -1
    cpdef list receive(self)
    cpdef bint has_message(self) except -1
    cpdef Traffic traffic(self, fd)

    cdef void _drop_frames(self) noexcept
    cdef int _make_room(self) except -1
    cdef bint _send(self, Message* message, bint more) except -1
    cdef int64_t _wire_bytes(self, Py_ssize_t size) noexcept
    cdef int _count_received(self) except -1
    cdef _forget_peer(self, Traffic traffic)
