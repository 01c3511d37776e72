"""`Delivery`: one record's share of its batch's outcome. Every send makes one, so it is tiny."""

cimport cython

import time
from itertools import count

from mq.client.arguments import wait_seconds


# The only cycle runs through an outcome's callbacks, which are dropped once they have run.
@cython.no_gc
@cython.freelist(8)
cdef class Delivery:
    """The result of a send, once it is known."""

    def __init__(self):
        raise TypeError("a Delivery comes from Producer.send")

    @property
    def _outcome(self):
        return self.outcome

    def done(self):
        """Whether the send has succeeded or failed."""
        return self.outcome.done

    def exception(self, timeout=None):
        """Wait, and return the send's error, or None."""
        if not self.outcome.done:
            self.outcome.wait(self.outcome, timeout)
        return self.outcome.show_error(self.index, 1)

    def result(self, timeout=None):
        """Wait, and return where the record was written, or raise its error."""
        error = self.exception(timeout)
        if error is not None:
            raise error
        return None if self.outcome is None else self.outcome.receipt(self.index, self.timestamp)

    def add_done_callback(self, callback):
        """Call `callback(delivery)` once it is done: on the producer's thread, or here if it is."""
        self.outcome.add_callback(callback, self)


@cython.final
@cython.no_gc
cdef class BulkDelivery(Delivery):
    """The result of `send_many`: the last record's receipt, or the first error."""

    def __cinit__(self):
        self.runs = []
        self.latest = {}

    cdef include_last(self, Delivery delivery):
        cdef RecordRange run = self.latest.get(delivery.outcome)
        if run is None or run.first + run.count != delivery.index:
            run = self.latest[delivery.outcome] = RecordRange.__new__(RecordRange)
            run.outcome, run.first = delivery.outcome, delivery.index
            self.runs.append(run)
        run.count += 1
        self.outcome, self.index = delivery.outcome, delivery.index
        self.timestamp = delivery.timestamp

    def done(self):
        return all([outcome.done for outcome in self.latest])

    def exception(self, timeout=None):
        cdef RecordRange run
        deadline = time.monotonic() + wait_seconds(timeout)
        for outcome in self.latest:
            if not outcome.done:
                outcome.wait(outcome, max(deadline - time.monotonic(), 0))
        errors = [run.outcome.show_error(run.first, run.count) for run in self.runs]
        return next(filter(None, errors), None)

    def add_done_callback(self, callback):
        finished = count(1)

        def after_one(delivery):
            if next(finished) == len(self.latest):
                callback(delivery)

        for outcome in self.latest:
            outcome.add_callback(after_one, self)
        if not self.latest:
            callback(self)


@cython.final
cdef class RecordRange:
    cdef object outcome
    cdef int32_t first, count
