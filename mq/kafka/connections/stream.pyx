"""The bytes of one connection, whether plain or encrypted. stream.pyi describes the classes."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITE, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EAGAIN, errno
from libc.string cimport memset
from posix.uio cimport iovec

import os

cdef extern from "<sys/socket.h>":
    cdef struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen

    int MSG_MORE, MSG_NOSIGNAL
    ssize_t recv(int fd, void* room, size_t size, int flags)
    ssize_t send(int fd, const void* start, size_t size, int flags)
    ssize_t sendmsg(int fd, const msghdr* message, int flags)


cdef class ByteStream:
    def __cinit__(self):
        self.key = ""

    cdef Py_ssize_t receive(self, uint8_t* room, Py_ssize_t size) except -1:
        """0 if nothing has come. Raises `EOFError` once the peer has closed."""
        cdef Py_ssize_t count
        self.may_have_bytes = False
        try:
            count = self.recv_into(PyMemoryView_FromMemory(<char*>room, size, PyBUF_WRITE))
        except BlockingIOError:
            return 0
        if not count:
            raise EOFError
        self.may_have_bytes = count == size or self.has_pending
        return count

    cpdef Py_ssize_t send(self, list buffers, bint more) except -1:
        raise NotImplementedError


cdef class PlainStream(ByteStream):
    def __init__(self, peer):
        self._peer = peer
        self._fd = peer.fileno()

    def fileno(self):
        return self._fd

    cdef Py_ssize_t receive(self, uint8_t* room, Py_ssize_t size) except -1:
        cdef Py_ssize_t count = recv(self._fd, room, size, 0)
        # A short read has emptied the socket, and the loop will say when there is more.
        self.may_have_bytes = count == size
        if count == 0:
            raise EOFError
        if count < 0 and errno != EAGAIN:
            PyErr_SetFromErrno(OSError)
        return max(count, 0)

    cpdef Py_ssize_t send(self, list buffers, bint more) except -1:
        cdef Py_buffer[MAX_BUFFERS_PER_SEND] views
        cdef iovec[MAX_BUFFERS_PER_SEND] pieces
        cdef msghdr message
        cdef Py_ssize_t sent, index, count = 0
        cdef int flags = MSG_NOSIGNAL | (MSG_MORE if more else 0)
        try:
            while count < min(len(buffers), MAX_BUFFERS_PER_SEND):
                PyObject_GetBuffer(buffers[count], &views[count], PyBUF_SIMPLE)
                pieces[count].iov_base, pieces[count].iov_len = views[count].buf, views[count].len
                count += 1
            if count == 1:  # The kernel has less to copy and check.
                sent = send(self._fd, views[0].buf, views[0].len, flags)
            else:
                memset(&message, 0, sizeof(message))
                message.msg_iov, message.msg_iovlen = &pieces[0], count
                sent = sendmsg(self._fd, &message, flags)
            if sent < 0:
                PyErr_SetFromErrno(OSError)
            return sent
        finally:
            for index in range(count):
                PyBuffer_Release(&views[index])

    def send_file(self, fd, offset, size):
        return os.sendfile(self._fd, fd, offset, size)

    def close(self):
        self._fd = -1
        self._peer.close()
