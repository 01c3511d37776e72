"""What runs for each record: `await send()`, `async for`, and sharing the loop meanwhile.

Neither has to wait while there is room or there are records, so each gives way at every tick of
the kernel's clock.
"""

cimport cython
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC_COARSE, clock_gettime, timespec

from mq.aio.turns cimport LoopTurns
from mq.client.producer.buffer cimport BatchBuffer
from mq.client.producer.delivery cimport BulkDelivery
from mq.client.producer.delivery cimport Delivery as CoreDelivery
from mq.client.producer.append cimport Appender, paired

from asyncio import CancelledError, sleep
from collections.abc import Sized

from mq.aio.turns import resolve

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident()
    ctypedef enum PySendResult:
        PYGEN_RETURN
        PYGEN_ERROR
    PySendResult PyIter_Send(object, PyObject*, PyObject**) except PYGEN_ERROR
    ctypedef struct PyAsyncMethods:
        PySendResult (*am_send)(PyObject*, PyObject*, PyObject**) except PYGEN_ERROR
    ctypedef struct AsyncType "PyTypeObject":
        PyAsyncMethods* tp_as_async


cdef inline int64_t _tick_ns() noexcept:
    """It moves with the kernel's tick, and is much cheaper to read than the exact time."""
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


@cython.final
cdef class TimeSlice:
    cdef object on_begin
    cdef bint has_begun
    cdef unsigned long thread
    cdef int64_t began_ns

    def __cinit__(self, on_begin):
        self.on_begin = on_begin

    cpdef bint is_over(self) except -1:
        self.begin()
        return _tick_ns() != self.began_ns

    cdef inline int begin(self) except -1:
        if not self.has_begun or self.thread != PyThread_get_thread_ident():
            self.on_begin().call_soon(self.end)
            self.has_begun, self.thread = True, PyThread_get_thread_ident()
            self.began_ns = _tick_ns()
        return 0

    async def give_way(self):
        await sleep(0)
        self.begin()

    def end(self):
        self.has_begun = False


@cython.final
cdef class _DeliveryContext:
    """What a producer's deliveries need of it. They must not keep the producer itself alive."""

    cdef LoopTurns driver
    cdef BatchBuffer buffer
    cdef object run_callback


@cython.final
@cython.freelist(8)
cdef class _Resolver:
    """A delivery's callback that wakes the task which awaits it."""

    cdef object future

    def __call__(self, delivery):
        resolve(self.future)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Delivery:
    """The result of a send. Await it for the `Receipt`, or for the send's error."""

    cdef CoreDelivery inner
    cdef _DeliveryContext context

    def __init__(self):
        raise TypeError("a Delivery comes from Producer.send")

    def __await__(self):
        cdef _DeliveryContext context = self.context
        cdef _Resolver resolver
        if not self.inner.done():
            resolver = _Resolver.__new__(_Resolver)
            resolver.future = context.driver.check().create_future()
            self.inner.add_done_callback(resolver)
            if context.buffer.has_open_batches():
                context.driver.wake()
            context.buffer.result_waiters += 1
            try:
                yield from resolver.future
            finally:
                context.buffer.result_waiters -= 1
        return self.inner.result()

    def done(self):
        """Whether the send has succeeded or failed."""
        return self.inner.done()

    def result(self):
        """Where the record was written, or raises its error. The delivery must be done."""
        return self.inner.result()

    def exception(self):
        """The send's error, or None. The delivery must be done."""
        return self.inner.exception()

    def add_done_callback(self, callback):
        """Call `callback(delivery)` once it is done. An async function runs as a task."""
        self.inner.add_done_callback(lambda _: self.context.run_callback(callback, self))


cdef class AsyncAppender(Appender):
    """The body of `mq.aio.Producer.send`. producer.py has its manual."""

    cdef TimeSlice time_slice
    cdef dict waiting_sends
    cdef _DeliveryContext context

    def __init__(self, serializer, key_serializer, waiting, driver not None, run_callback):
        accumulator, pump = waiting.accumulator, driver.pump
        super().__init__(
            accumulator.batches_by_topic, serializer, key_serializer, waiting.send, pump, pump
        )
        self.time_slice, self.waiting_sends = driver.turn, waiting.by_topic
        self.context = _DeliveryContext.__new__(_DeliveryContext)
        self.context.driver, self.context.buffer = driver, accumulator
        self.context.run_callback = run_callback

    async def send(self, topic, value, key=None, *, headers=None, partition=None, timestamp=None):
        self.time_slice.begin()
        queued = self._send(topic, value, key, headers, partition, timestamp)
        if type(queued) is not CoreDelivery:
            queued = await queued.delivery()
        elif self.time_slice.is_over():
            await sleep(0)
        return self._delivery(queued)

    async def send_many(self, topic, values, keys=None):
        cdef BulkDelivery bulk = BulkDelivery.__new__(BulkDelivery)
        self.time_slice.begin()
        pairs = paired(values, keys)
        try:
            for value, key in pairs:
                queued = self._send(topic, value, key, None, None, None)
                if type(queued) is not CoreDelivery:
                    queued = await queued.delivery()
                elif self.time_slice.is_over():
                    await self.time_slice.give_way()
                bulk.include_last(queued)
        except CancelledError:
            # The caller cannot tell how far a list has come, so all of it goes.
            if keys is not None or isinstance(values, Sized):
                for value, key in pairs:
                    self._send(topic, value, key, None, None, None)
            raise
        if self.time_slice.is_over():
            await sleep(0)
        return self._delivery(bulk)

    cdef _batches_for(self, topic):
        if self.waiting_sends and topic in self.waiting_sends:
            return None
        return self.batches_by_topic.get(topic)

    cdef Delivery _delivery(self, CoreDelivery inner):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        delivery.inner, delivery.context = inner, self.context
        return delivery


@cython.final
cdef class RecordIterator:
    cdef TimeSlice time_slice
    cdef object unfinished, next_cursor

    def __cinit__(self, TimeSlice time_slice not None, unfinished, next_cursor):
        self.time_slice, self.unfinished, self.next_cursor = time_slice, unfinished, next_cursor

    def __aiter__(self):
        return self

    def __anext__(self):
        cdef NextRecord next_record = NextRecord.__new__(NextRecord)
        next_record.records = self
        return next_record

    cdef inline _take(self):
        cursor = self.unfinished.iterated
        while cursor is not None:
            if (record := next(cursor, None)) is not None:
                return record
            cursor = self.unfinished.move_on()
        return None

    async def _wait(self):
        # Every wait comes before the record is taken, so a cancelled call has taken none.
        if self.time_slice.is_over():
            self.unfinished.accept()
            await self.time_slice.give_way()
        while (record := self._take()) is None:
            if await self.next_cursor() is None:
                raise StopAsyncIteration
        return record


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class NextRecord:
    """A coroutine that makes a real one only if it has to wait. A real one for each record halved
    the rate of `async for`."""

    cdef RecordIterator records
    cdef object waiting

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        return self.send(None)

    def send(self, value):
        if (record := self._ready()) is not None:
            raise StopIteration(record)
        return self._waiting().send(value)

    def throw(self, *error):
        return self._waiting().throw(*error)

    def close(self):
        self._waiting().close()

    cdef inline _ready(self):
        if self.waiting is not None or self.records.time_slice.is_over():
            return None
        return self.records._take()

    cdef inline _waiting(self):
        if self.waiting is None:
            self.waiting = self.records._wait()
        return self.waiting


cdef PySendResult _send(PyObject* target, PyObject* value, PyObject** result) except PYGEN_ERROR:
    """`NextRecord.send` without the cost of a StopIteration."""
    result[0] = NULL
    record = (<NextRecord>target)._ready()
    if record is None:
        return PyIter_Send((<NextRecord>target)._waiting(), value, result)
    Py_INCREF(record)
    result[0] = <PyObject*>record
    return PYGEN_RETURN


# Cython has no syntax for this slot.
(<AsyncType*>NextRecord).tp_as_async.am_send = _send
