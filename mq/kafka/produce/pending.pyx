"""A Produce request, from its arrival until the shards have settled all its batches."""

cimport cython

from mq.kafka.produce.codec cimport TopicRecords

from kio.schema.errors import ErrorCode

cdef enum:
    WINDOW_BYTES = 4 << 20

cdef double SWEEP_SECONDS = 0.1
cdef int TIMED_OUT = ErrorCode.request_timed_out
cdef bytes TIMED_OUT_MESSAGE = b"The batch was not acknowledged within the timeout."


@cython.final
cdef class Window:
    """What one connection has on its way to the shards. With `WINDOW_BYTES` it is not read."""

    def __init__(self, Connection connection not None):
        self._connection = connection

    cdef int count(self, Py_ssize_t size) except -1:
        self._bytes += size
        if self._bytes >= WINDOW_BYTES:
            self._resume = self._resume or self._connection.hold()
        elif self._resume is not None:
            resume, self._resume = self._resume, None
            resume()
        return 0


@cython.final
cdef class Timeouts:
    """Replies to the requests whose time is up. Batches outside a transaction go on after that."""

    def __init__(self, Loop loop not None):
        self._loop = loop
        self._pending = {}

    cdef int _schedule_sweep(self) except -1:
        if self._pending and not self._is_sweep_scheduled:
            self._is_sweep_scheduled = True
            self._loop.after(SWEEP_SECONDS, self._sweep)
        return 0

    def _sweep(self):
        cdef PendingProduce pending
        cdef double allowed_seconds
        self._is_sweep_scheduled = False
        for pending in list(self._pending):
            allowed_seconds = max(pending.request.timeout_ms / 1000.0, SWEEP_SECONDS)
            if pending.arrived_at + allowed_seconds <= self._loop.now:
                del self._pending[pending]
                pending._reply()
        self._schedule_sweep()


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class PendingProduce:
    cdef int begin(self, ApiCall call, ProduceRequest request, Window window) except -1:
        """From `Api.serve`. Keeps the body until the last `count_down`, or until `release`."""
        self.call, self.connection, self.request = call, call.connection, request
        self._kept = self.connection.keep_body()
        self._unsettled = 1
        self._window = window
        return window.count(call.body_bytes)

    cdef int expect(self, PartitionRecords records) except -1:
        """One more batch is on its way."""
        self._unsettled += 1
        records.code, records.message = TIMED_OUT, TIMED_OUT_MESSAGE
        records.base_offset = records.log_start_offset = NO_OFFSET
        return 0

    cdef int limit_wait(self, Timeouts timeouts) except -1:
        self._timeouts = timeouts
        timeouts._pending[self] = None
        return timeouts._schedule_sweep()

    cdef int count_down(self) except -1:
        """Once for each batch when it has its result, and once when all are on their way."""
        self._unsettled -= 1
        if not self._unsettled:
            self._reply()
            self.release()
        return 0

    cdef int release(self) except -1:
        if self._timeouts is not None:
            self._timeouts._pending.pop(self, None)
        if self._kept is not None:
            self.connection.buffers.release_detached(self._kept)
            self._kept = None
        return self._window.count(-self.call.body_bytes)

    cdef int _reply(self) except -1:
        cdef TopicRecords topic
        cdef PartitionRecords records
        if self.call.parts is not None:
            return 0
        if self.request.acks != ACKS_NONE:
            reply = self.request.encode_response(self.call.reply_header_bytes())
            return self.call.answer_in_place(reply)
        self.call.no_reply()
        for topic in self.request.topics:
            for records in topic.partitions:
                if records.code:  # Nothing else would make the client look for the new leader.
                    reason = records.message.decode()
                    self.connection.close(f"A batch that it sent with acks=0 failed: {reason}")
                    return 0
        return 0
