"""What became of a send. A batch has one `BatchResult`, and each of its records a `Delivery`.

They are Kafka's `ProduceRequestResult` and `FutureRecordMetadata`. Every send makes a `Delivery`,
so it is tiny. delivery.pyi documents each call.
"""

cimport cython
from cpython.object cimport PyObject_GenericSetAttr
from libc.math cimport INFINITY

import logging
import time
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import count

from mq.client.arguments import seconds, wait_seconds
from mq.client.consumer import pending_sends

log = logging.getLogger("mq")

_in_callback = ContextVar("in_callback", default=False)


@dataclass(frozen=True, slots=True)
class Receipt:
    """Where a record was written."""

    topic: str
    partition: int
    offset: int | None
    """`None` with `acks=0`."""

    timestamp: int


cdef _new_receipt(topic, partition, offset, timestamp):
    """A frozen dataclass's own `__init__` is interpreted, and takes several times as long."""
    receipt = object.__new__(Receipt)
    PyObject_GenericSetAttr(receipt, "topic", topic)
    PyObject_GenericSetAttr(receipt, "partition", partition)
    PyObject_GenericSetAttr(receipt, "offset", offset)
    PyObject_GenericSetAttr(receipt, "timestamp", timestamp)
    return receipt


cdef BatchResult new_result(topic, wait, partition):
    cdef BatchResult result = BatchResult.__new__(BatchResult)
    result.topic, result.wait, result.partition = topic, wait, partition
    return result


@cython.final
cdef class BatchResult(Completion):
    def __cinit__(self):
        self.read_by = False

    def __init__(self, topic, wait, partition):
        self.topic, self.wait, self.partition = topic, wait, partition

    @property
    def seen(self):
        return self.shown or frozenset()

    def split(self, parts):
        cdef BatchResult result
        results = [BatchResult(self.topic, self.wait, number) for number, _ in parts]
        moved_to = {}
        for result, (_, indexes) in zip(results, parts, strict=True):
            # With acks=0 its deliveries may have been told already.
            result.done, result.whole = self.done, None if self.done else self
            for new, old in enumerate(indexes):
                moved_to[old] = result, new
        if not self.done:
            self.moved_to = [moved_to[index] for index in range(len(moved_to))]
            self.open_parts = len(results)
        return results

    def successors(self):
        return {result for result, _ in self.moved_to} if self.moved_to else ()

    cdef int finish(self, due_callbacks) except -1:
        """Mark it as done, and likewise those of which it was the last unfinished part."""
        cdef BatchResult whole = self.whole
        self.done, self.whole = True, None
        if self.callbacks:
            due_callbacks.extend([self.run_callback] * len(self.callbacks))
        if whole is not None:
            whole.error = whole.error or self.error
            whole.open_parts -= 1
            if not whole.open_parts:
                whole.finish(due_callbacks)
        return 0

    cdef receipt(self, int32_t index, int64_t timestamp):
        cdef BatchResult result
        if self.moved_to:
            result, index = self.moved_to[index]
            return result.receipt(index, timestamp)
        offset = None if self.base_offset is None else self.base_offset + index
        return _new_receipt(self.topic, self.partition, offset, timestamp)

    cpdef show_error(self, first, count):
        if self.error is None:
            return None
        if self.moved_to:
            errors = [result.show_error(n, 1) for result, n in self.moved_to[first : first + count]]
            return next(filter(None, errors), None)
        cdef set empty = set()  # Another thread may run while this is made.
        if self.shown is None:
            self.shown = empty
        self.shown.update(range(first, first + count))
        if len(self.shown) >= self.count and not _in_callback.get():
            self.read_by = pending_sends.reader()
            pending_sends.note_error_seen(self)
        # A new error for each reader, so that no traceback keeps memory alive.
        return type(self.error)(str(self.error), maybe_written=self.error.maybe_written)

    cdef add_callback(self, callback, delivery):
        # No lock: whoever removes an entry runs it, and `done` is set before the list is read.
        entry = callback, delivery
        cdef list empty = []
        if self.callbacks is None:
            self.callbacks = empty
        if not self.done:
            self.callbacks.append(entry)
            if not self.done:
                return
            try:
                self.callbacks.remove(entry)
            except ValueError:
                return
        self._call(callback, delivery)

    def run_callback(self):
        try:
            callback, delivery = self.callbacks.pop(0)
        except IndexError:
            return
        self._call(callback, delivery)

    cdef _call(self, callback, delivery):
        token = _in_callback.set(True) if self.error else None
        try:
            callback(delivery)
        except Exception:
            log.exception("A delivery's callback raised.")
        finally:
            if token:
                _in_callback.reset(token)


# The only cycle runs through a result's callbacks, which are dropped once they have run.
@cython.no_gc
@cython.freelist(8)
cdef class Delivery:
    """The result of a send, once it is known."""

    def __init__(self):
        raise TypeError("a Delivery comes from Producer.send")

    @property
    def _batch_result(self):
        return self.batch_result

    cpdef bint done(self) except -1:
        """Whether the send has succeeded or failed."""
        return self.batch_result.done

    cpdef exception(self, timeout=None):
        """Wait, and return the send's error, or None."""
        if not self.batch_result.done:
            limit = INFINITY if timeout is None else seconds("timeout", timeout)
            self.batch_result.wait(self.batch_result, limit)
        return self.batch_result.show_error(self.index, 1)

    cpdef result(self, timeout=None):
        """Wait, and return where the record was written, or raise its error."""
        error = self.exception(timeout)
        if error is not None:
            raise error
        if self.batch_result is None:
            return None
        return self.batch_result.receipt(self.index, self.timestamp)

    cpdef add_done_callback(self, callback):
        """Call `callback(delivery)` once it is done: on the producer's thread, or here if it is."""
        self.batch_result.add_callback(callback, self)


@cython.no_gc
cdef class BulkDelivery(Delivery):
    """The result of `send_many`: the last record's receipt, or the first error."""

    def __cinit__(self):
        self.ranges = []
        self.latest = {}

    cdef include_last(self, Delivery delivery):
        cdef RecordRange part = self.latest.get(delivery.batch_result)
        if part is None or part.first + part.count != delivery.index:
            part = self.latest[delivery.batch_result] = RecordRange.__new__(RecordRange)
            part.batch_result, part.first = delivery.batch_result, delivery.index
            self.ranges.append(part)
        part.count += 1
        self.batch_result, self.index = delivery.batch_result, delivery.index
        self.timestamp = delivery.timestamp

    cpdef bint done(self) except -1:
        return all([batch_result.done for batch_result in self.latest])

    cpdef exception(self, timeout=None):
        cdef RecordRange part
        deadline = time.monotonic() + wait_seconds(timeout)
        for batch_result in self.latest:
            if not batch_result.done:
                batch_result.wait(batch_result, max(deadline - time.monotonic(), 0))
        errors = [part.batch_result.show_error(part.first, part.count) for part in self.ranges]
        return next(filter(None, errors), None)

    cpdef add_done_callback(self, callback):
        cdef BatchResult batch_result
        after_one = partial(_after_one, count(1), len(self.latest), callback)
        for batch_result in self.latest:
            batch_result.add_callback(after_one, self)
        if not self.latest:
            callback(self)


def _after_one(finished, total, callback, delivery):
    if next(finished) == total:
        callback(delivery)


@cython.final
cdef class RecordRange:
    """Neighbouring records of one batch."""

    cdef object batch_result
    cdef int32_t first, count
