"""What runs for each record: `await send()`, `async for`, and sharing the loop meanwhile.

Neither has to wait while there is room or there are records, so each gives way by the clock.
"""

cimport cython
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from mq.client.delivery cimport BulkDelivery
from mq.client.delivery cimport Delivery as Share
from mq.client.intake cimport Intake, paired

from asyncio import CancelledError, sleep
from collections.abc import Sized

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident()

cdef enum:
    # A round of the loop costs some 20 µs, so giving way this often costs a few percent.
    TURN_NS = 1_000_000


cdef inline int64_t _now_ns() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


@cython.final
cdef class Turn:
    cdef object attend
    cdef bint has_begun
    cdef unsigned long thread
    cdef int64_t ends_ns

    def __cinit__(self, attend):
        self.attend = attend

    cpdef bint is_over(self) except -1:
        if self.has_begun and self.thread == PyThread_get_thread_ident():
            return _now_ns() >= self.ends_ns
        self.attend().call_soon(self.end)
        self.has_begun, self.thread = True, PyThread_get_thread_ident()
        self.ends_ns = _now_ns() + TURN_NS
        return False

    async def give_way(self):
        await sleep(0)
        self.is_over()

    def end(self):
        self.has_begun = False


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Delivery:
    """The result of a send. Await it for the `Receipt`, or for the send's error."""

    cdef Share share
    cdef object confirmations

    def __init__(self):
        raise TypeError("a Delivery comes from Producer.send")

    def __await__(self):
        return self.confirmations.wait(self.share).__await__()

    def done(self):
        """Whether the send has succeeded or failed."""
        return self.share.done()

    def result(self):
        """Where the record was written, or raises its error. The delivery must be done."""
        return self.share.result()

    def exception(self):
        """The send's error, or None. The delivery must be done."""
        return self.share.exception()

    def add_done_callback(self, callback):
        """Call `callback(delivery)` once it is done. An async function runs as a task."""
        self.share.add_done_callback(lambda _: self.confirmations.call(callback, self))


cdef class LoopIntake(Intake):
    cdef Turn turn
    cdef dict lines
    cdef object confirmations

    def __init__(self, slots, serializer, lines, driver, confirmations):
        super().__init__(slots, serializer, lines.send, driver.pump)
        self.turn, self.lines, self.confirmations = driver.turn, lines.by_topic, confirmations

    async def send(self, topic, value, key=None, *, headers=None, partition=None, timestamp=None):
        """Queue a copy of one record, and return its `Delivery`."""
        cdef bint is_late = self.turn.is_over()
        queued = self._send(topic, value, key, headers, partition, timestamp)
        if type(queued) is not Share:
            queued = await queued.delivery()
        elif is_late:
            await sleep(0)
        return self._delivery(queued)

    async def send_many(self, topic, values, keys=None):
        """Queue a record for each value, and return one `Delivery` for them all."""
        cdef BulkDelivery bulk = BulkDelivery.__new__(BulkDelivery)
        cdef bint is_late = self.turn.is_over()
        pairs = paired(values, keys)
        try:
            for value, key in pairs:
                is_late = self.turn.is_over()
                queued = self._send(topic, value, key, None, None, None)
                if type(queued) is not Share:
                    queued = await queued.delivery()
                elif is_late:
                    await sleep(0)
                bulk.include_last(queued)
        except CancelledError:
            # The caller cannot tell how far a list has come, so all of it goes.
            if keys is not None or isinstance(values, Sized):
                for value, key in pairs:
                    self._send(topic, value, key, None, None, None)
            raise
        if is_late and bulk.outcome is None:
            await sleep(0)
        return self._delivery(bulk)

    cdef _open_slots(self, topic):
        return None if self.lines and topic in self.lines else self.slots.get(topic)

    cdef Delivery _delivery(self, Share share):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        delivery.share, delivery.confirmations = share, self.confirmations
        return delivery


@cython.final
cdef class Records:
    cdef Turn turn
    cdef object hand, borrow

    def __cinit__(self, Turn turn not None, hand, borrow):
        self.turn, self.hand, self.borrow = turn, hand, borrow

    def __aiter__(self):
        return self

    async def __anext__(self):
        # Every wait comes before the record is taken, so a cancelled call has taken none.
        if self.turn.is_over():
            self.hand.accept()
            await self.turn.give_way()
        cursor = self.hand.iterated
        while cursor is None or (record := next(cursor, None)) is None:
            if (cursor := await self.borrow()) is None:
                raise StopAsyncIteration
        return record
