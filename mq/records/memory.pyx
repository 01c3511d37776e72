"""The memory that batches live in: a view of a caller's buffer, or a buffer from the pool.

The pool exists because malloc hands large blocks back to the kernel, and fresh pages cost more
than encoding does. A block returns to it when its last reference goes, so one that ZeroMQ is still
sending cannot be reused. The GIL guards the pool.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_SIMPLE,
    PyBUF_WRITABLE,
    PyBuffer_FillInfo,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from libc.stdlib cimport free, malloc

cdef extern from "Python.h":
    int PyBUF_READ
    object PyMemoryView_FromMemory(char*, Py_ssize_t, int)


@cython.final
@cython.freelist(8)
cdef class BufferView:
    """Keeps a buffer's bytes where they are for as long as it lives."""

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef BufferView _view(object buffer, int flags):
    cdef BufferView held = BufferView.__new__(BufferView)
    PyObject_GetBuffer(buffer, &held.view, flags)
    held.start = <uint8_t*>held.view.buf
    held.size = held.view.len
    return held


cdef BufferView view_readable(object buffer):
    return _view(buffer, PyBUF_SIMPLE)


cdef BufferView view_writable(object buffer):
    return _view(buffer, PyBUF_WRITABLE)


cdef object window(const uint8_t* start, Py_ssize_t size):
    """A memoryview that keeps nothing alive: only for a library call that does not retain it."""
    return PyMemoryView_FromMemory(<char*>start, size, PyBUF_READ)


# A block of class n has 2**n bytes.
cdef enum:
    SMALLEST_CLASS = 8
    CLASS_COUNT = 26
    MAX_IDLE_BYTES = 64 << 20  # a producer's default `buffer_bytes`

cdef struct Idle:
    Idle* next

cdef Idle* idle[CLASS_COUNT]  # stacks, so that the block used next is the warmest
cdef Py_ssize_t idle_bytes = 0
cdef int next_evicted_class = 0


cdef inline Py_ssize_t _class_bytes(int size_class) noexcept:
    return <Py_ssize_t>1 << size_class


cdef void* _pop(int size_class) noexcept:
    global idle_bytes
    cdef Idle* top = idle[size_class]
    if top != NULL:
        idle[size_class] = top.next
        idle_bytes -= _class_bytes(size_class)
    return top


cdef void _push(int size_class, Idle* block) noexcept:
    global idle_bytes, next_evicted_class
    # Evicting from each class in turn keeps sizes no longer in use from filling the pool.
    while idle_bytes + _class_bytes(size_class) > MAX_IDLE_BYTES:
        free(_pop(next_evicted_class))
        next_evicted_class = (next_evicted_class + 1) % CLASS_COUNT
    block.next = idle[size_class]
    idle[size_class] = block
    idle_bytes += _class_bytes(size_class)


@cython.final
cdef class PooledBuffer:
    """Writable memory from the pool, with whatever its last user left in it."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Py_ssize_t size = _class_bytes(self.size_class) if self.start != NULL else 0
        PyBuffer_FillInfo(view, self, self.start, size, False, flags)

    def __dealloc__(self):
        if self.start != NULL:
            _push(self.size_class, <Idle*>self.start)


cdef PooledBuffer take_buffer(Py_ssize_t size):
    """A block of at least `size` bytes."""
    assert size <= _class_bytes(CLASS_COUNT - 1)
    cdef PooledBuffer block = PooledBuffer.__new__(PooledBuffer)
    block.size_class = SMALLEST_CLASS
    while _class_bytes(block.size_class) < size:
        block.size_class += 1
    block.start = <uint8_t*>_pop(block.size_class)
    if block.start == NULL:
        block.start = <uint8_t*>malloc(_class_bytes(block.size_class))
    if block.start == NULL:
        raise MemoryError
    return block


def scratch(Py_ssize_t size):
    if not 0 <= size <= _class_bytes(CLASS_COUNT - 1):
        raise ValueError(f"the pool has no block of {size} bytes")
    return memoryview(take_buffer(size))[:size]
