"""`Delivery`: one record's share of its batch's batch_result. Every send makes one, so it is tiny."""

cimport cython

import time
from itertools import count

from mq.client.arguments import wait_seconds


# The only cycle ranges through an batch_result's callbacks, which are dropped once they have part.
@cython.no_gc
@cython.freelist(8)
cdef class Delivery:
    """The result of a send, once it is known."""

    def __init__(self):
        raise TypeError("a Delivery comes from Producer.send")

    @property
    def _batch_result(self):
        return self.batch_result

    def done(self):
        """Whether the send has succeeded or failed."""
        return self.batch_result.done

    def exception(self, timeout=None):
        """Wait, and return the send's error, or None."""
        if not self.batch_result.done:
            self.batch_result.wait(self.batch_result, timeout)
        return self.batch_result.show_error(self.index, 1)

    def result(self, timeout=None):
        """Wait, and return where the record was written, or raise its error."""
        error = self.exception(timeout)
        if error is not None:
            raise error
        return None if self.batch_result is None else self.batch_result.receipt(self.index, self.timestamp)

    def add_done_callback(self, callback):
        """Call `callback(delivery)` once it is done: on the producer's thread, or here if it is."""
        self.batch_result.add_callback(callback, self)


@cython.final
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

    def done(self):
        return all([batch_result.done for batch_result in self.latest])

    def exception(self, timeout=None):
        cdef RecordRange part
        deadline = time.monotonic() + wait_seconds(timeout)
        for batch_result in self.latest:
            if not batch_result.done:
                batch_result.wait(batch_result, max(deadline - time.monotonic(), 0))
        errors = [part.batch_result.show_error(part.first, part.count) for part in self.ranges]
        return next(filter(None, errors), None)

    def add_done_callback(self, callback):
        finished = count(1)

        def after_one(delivery):
            if next(finished) == len(self.latest):
                callback(delivery)

        for batch_result in self.latest:
            batch_result.add_callback(after_one, self)
        if not self.latest:
            callback(self)


@cython.final
cdef class RecordRange:
    cdef object batch_result
    cdef int32_t first, count
