"""Whole messages to and from a ZeroMQ socket, in one call that never blocks.

It calls the libzmq that pyzmq has loaded. pyzmq itself takes a Python call for each frame and
each option, gives up the GIL in every one, and wakes a thread for each frame that it did not copy.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EAGAIN, EHOSTUNREACH, EINTR, errno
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
    Loan* exchange "mq_exchange"(Loan** place, Loan* value) nogil
    bint replace "mq_replace"(Loan** place, Loan** expected, Loan* value) nogil

cpdef enum:
    LARGE_FRAME_BYTES = 32 << 10

cdef Library lib
if not load(&lib, os.fsencode(_zmq.__file__)):
    raise ImportError(f"{_zmq.__file__} is not linked to a shared libzmq. Install pyzmq's wheel.")


cdef struct Loan:
    # A buffer that ZeroMQ sends from.
    Py_buffer view
    Loan* next

cdef Loan* returned = NULL


cdef void _return_loan(void* data, void* hint) noexcept nogil:
    """ZeroMQ calls this on its own thread, which must not wait for the GIL."""
    cdef Loan* loan = <Loan*>hint
    loan.next = NULL
    while not replace(&returned, &loan.next, loan):
        pass


cpdef void release_sent() noexcept:
    cdef Loan* loan = exchange(&returned, NULL)
    cdef Loan* done
    while loan != NULL:
        done, loan = loan, loan.next
        PyBuffer_Release(&done.view)
        free(done)


cdef int _fill(Message* message, object frame) except -1:
    """Makes a message that holds a copy of a small frame, or the loan of a large one."""
    cdef Py_buffer view
    cdef Loan* loan
    PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
    if view.len >= LARGE_FRAME_BYTES:
        loan = <Loan*>malloc(sizeof(Loan))
        if loan != NULL and lib.init_data(message, view.buf, view.len, _return_loan, loan) == 0:
            loan.view = view
            return 0
        free(loan)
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


@cython.final
cdef class Channel:
    cdef object socket
    cdef void* handle
    cdef _Frame first  # of the message received last

    def __cinit__(self, socket):
        self.socket, self.handle = socket, <void*><size_t>socket.underlying

    def send(self, frames):
        cdef Message message
        cdef Py_ssize_t following = len(frames)
        cdef int error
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
