"""A producer's batches, from their first record until they are resolved, and the waits for them.

This is the accumulator's steady half. buffer.pyi documents the calls that Python makes.
"""

from cpython.time cimport monotonic
from libc.math cimport INFINITY

from mq.client.producer.delivery cimport BatchResult
from mq.client.producer.partition_queue cimport IN_FLIGHT

import logging

from mq.client.producer.failures import UnseenFailures, copy_error
from mq.protocol.errors import TimedOut


cdef class BatchBuffer:
    """The user's threads open and fill its batches (append.pyx). The session's turns drain them."""

    def __init__(self, Session session not None, total_bytes, compression, run_blocking, on_change):
        self.session, self.compression = session, compression
        self.run_blocking, self.on_change = run_blocking, on_change
        self.budget, self.failures = BufferBudget(total_bytes), UnseenFailures()
        self.unresolved, self.outgrown = LinkedList(), {}

    def register_changes(self):
        self.register_since(self.session.requests.now)

    cdef int register_since(self, double lingers_from) except -1:
        """As `register_changes`, for batches that may have been open since then."""
        cdef ProducerBatch batch
        cdef list changed, empty
        if not self.budget.changed:
            return 0
        empty = []
        changed, self.budget.changed = self.budget.changed, empty
        for batch in changed:
            if batch.serial == 0:
                self.serial += 1
                self.open_count += 1
                batch.serial, batch.queue.open = self.serial, batch
                batch.opened_at, batch.lingers_from = self.session.requests.now, lingers_from
                self.unresolved.append(batch)
            elif batch is batch.queue.open:
                self.seal(batch.queue)
            self.on_change(batch.queue)
        return 0

    cpdef seal(self, PartitionQueue queue):
        cdef ProducerBatch batch = queue.open
        assert batch is not None
        queue.stop_filling(batch)
        queue.open = None
        self.open_count -= 1
        batch.seal(self.compression)
        queue.add_sealed(batch)

    cdef int notify(self, ProducerBatch batch, offset, error) except -1:
        """Tell the batch's deliveries, unless they have been told."""
        cdef BatchResult result = batch.result
        if result.done:
            if error is not None:
                message = "%d records sent with acks=0 failed. %s"
                self.session.log(logging.WARNING, message, batch.count, error)
            return 0
        if error is None:
            result.base_offset = offset
        else:
            result.error = error
            self.failures.add(result, batch.count)
        return result.finish(self.session.callbacks)

    cdef int resolve(self, ProducerBatch batch, offset, error) except -1:
        """End a batch with its first offset or else its error, and free its memory."""
        cdef PartitionQueue queue = batch.queue
        if batch is queue.open:
            self.seal(queue)
        if error is not None:
            error = copy_error(error, batch.maybe_written or batch.state == IN_FLIGHT)
            self.session.again()
        self.notify(batch, offset, error)
        queue.resolve(batch, error is None)
        batch.unlink()
        self.budget.free_bytes += batch.held_bytes
        return 0

    def fail(self, ProducerBatch batch not None, error not None):
        self.resolve(batch, None, error)

    cdef double expire(self) except? -1:
        """Fail the batches whose time is up, and say when the next one's is."""
        cdef Session session = self.session
        cdef ProducerBatch batch
        while self.unresolved.first is not None:
            batch = <ProducerBatch>self.unresolved.first
            if session.requests.now < batch.opened_at + session.timeout:
                return batch.opened_at + session.timeout
            queue = batch.queue
            error = session.metadata.explain(queue.topic, queue.partition.number, queue.last_error)
            self.last_expiry = copy_error(error, maybe_written=False)
            self.resolve(batch, None, error)
            self.on_change(queue)
        return INFINITY

    def batches(self):
        cdef list found = []
        link = self.unresolved.first
        while link is not None:
            found.append(link)
            link = link.after
        return found

    def set_batches(self, batches):
        self.unresolved.clear()
        for batch in batches:
            self.unresolved.append(<ProducerBatch?>batch)

    def flush(self, double timeout):
        self.register_since(self.session.requests.now)
        cdef double deadline = self.session.requests.now + timeout
        cdef int64_t last = self.serial
        self.drain_waiters += 1
        try:
            while (
                self.unresolved.first is not None
                and (<ProducerBatch>self.unresolved.first).serial <= last
            ):
                if self.session.requests.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.drain_waiters -= 1

    def block_until_done(self, BatchResult result not None, double timeout):
        cdef double began_at = monotonic()
        if self.watch is not None and not self.has_open_batches():
            self.result_waiters += 1
            try:
                self.watch(result, timeout)
            finally:
                self.result_waiters -= 1
        if not result.done:
            self.run_blocking(self._wait_for(result, timeout, monotonic() - began_at))

    def _wait_for(self, BatchResult result, double timeout, double waited):
        cdef double deadline = self.session.requests.now + timeout - waited
        self.result_waiters += 1
        try:
            while not result.done:
                if self.session.requests.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.result_waiters -= 1


def still_waiting(timeout):
    return TimedOut(f"No acknowledgement came within {timeout:g} s. Sending goes on: wait again.")
