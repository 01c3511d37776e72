"""A thread that does one synced write at a time and never takes the GIL.

Every acknowledgement waits for such a write. A Python thread would first wait for the loop to let
go of the GIL, and then keep the loop waiting for it, both before the write and after.
"""

cimport cython
from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int64_t, uint8_t, uint64_t
from posix.unistd cimport pwrite

from mq.records.memory cimport BufferView, view_readable

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int is_shared, unsigned int value)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)
    int sem_trywait(sem_t*)

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_write(int fd, uint64_t count)


@cython.final
cdef class SyncedWriter:
    cdef sem_t started, ended  # Each hands the fields below to the other thread.
    cdef int eventfd, fd, error
    cdef const uint8_t* data
    cdef Py_ssize_t size
    cdef int64_t position
    cdef BufferView held

    def __cinit__(self, int eventfd):
        self.eventfd = eventfd
        sem_init(&self.started, 0, 0)
        sem_init(&self.ended, 0, 0)

    def start(self, int fd, data, int64_t position):
        assert self.held is None
        self.held = view_readable(data)
        self.fd, self.position = fd, position
        self.data, self.size = self.held.start, self.held.size
        sem_post(&self.started)

    def take_result(self):
        if self.held is None or sem_trywait(&self.ended) != 0:
            return None
        self.held = None
        return self.error

    def stop(self):
        self.eventfd = -1
        sem_post(&self.started)

    def serve(self):
        with nogil:
            while True:
                if sem_wait(&self.started) != 0:
                    continue
                if self.eventfd < 0:
                    break
                self.error = _write_all(self.fd, self.data, self.size, self.position)
                sem_post(&self.ended)
                eventfd_write(self.eventfd, 1)


cdef int _write_all(int fd, const uint8_t* data, Py_ssize_t size, int64_t position) noexcept nogil:
    cdef Py_ssize_t count, done = 0
    while done < size:
        count = pwrite(fd, data + done, size - done, position + done)
        if count > 0:
            done += count
        elif count == 0:
            return EIO
        elif errno != EINTR:
            return errno
    return 0
