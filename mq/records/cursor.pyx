"""Decoding: the batches of a fetch reply become `Record`s, one at a time."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from posix.time cimport CLOCK_MONOTONIC_COARSE, clock_gettime, timespec

from mq.records cimport layout
from mq.records.batch cimport BatchHeader, verified_header_at
from mq.records.compression cimport find_records
from mq.records.framing cimport RawRecord, Span, take_field, take_record, take_varint
from mq.records.memory cimport Borrowed, borrow
from mq.records.record cimport Record

from mq.protocol.errors import CorruptRecord, MessageTooLarge


cdef inline bytes _copy(Span field):
    if field.start == NULL:
        return None
    return PyBytes_FromStringAndSize(<const char*>field.start, field.size)


cdef tuple _header_pairs(Span rest):
    """Decodes headers that `take_record` has accepted."""
    cdef int64_t count = 0
    cdef Span name, value
    cdef list pairs = []
    take_varint(&rest, 32, &count)
    while take_field(&rest, &name) and take_field(&rest, &value):
        pairs.append(((<const char*>name.start)[: name.size].decode("utf-8"), _copy(value)))
    return tuple(pairs)


@cython.final
cdef class RecordCursor:
    cdef Borrowed reply
    cdef str topic
    cdef int32_t partition
    cdef int64_t next_offset, stop_offset
    cdef public int64_t gate
    cdef public double open_until
    cdef int64_t handed_offset
    cdef bint closed
    cdef str damage  # what is wrong at `next_offset`, once that is known

    # The batch being read.
    cdef BatchHeader batch
    cdef Py_ssize_t batch_end  # its end in the reply
    cdef bytes expanded  # holds `unread` if the batch is compressed
    cdef Span unread
    cdef int32_t unread_count
    cdef int64_t last_offset_delta

    # The record to hand out next, parsed but not yet copied.
    cdef bint has_ahead
    cdef RawRecord ahead

    def __cinit__(self, buffer, str topic not None, int32_t partition, int64_t start_offset):
        self.reply = borrow(buffer)
        self.topic = topic
        self.partition = partition
        self.next_offset = start_offset
        self.stop_offset = self.gate = INT64_MAX
        self.open_until = INFINITY
        self.handed_offset = -1

    def __iter__(self):
        return self

    def __next__(self):
        if self._look_ahead() and self.next_offset < self.gate and self._is_in_time():
            return self._hand_out()
        self._raise_damage()
        raise StopIteration

    def take(self, Py_ssize_t n):
        cdef list records = []
        while len(records) < n and self._look_ahead() and self.next_offset < self.gate:
            records.append(self._hand_out())
        if not records:
            self._raise_damage()
        return records

    @property
    def position(self):
        self._look_ahead()
        return self.next_offset

    @property
    def last_offset(self):
        return None if self.handed_offset < 0 else self.handed_offset

    @property
    def exhausted(self):
        return not self._look_ahead() and (self.damage is None or self._stopped())

    def stop_at(self, int64_t offset):
        self.stop_offset = offset

    def close(self):
        self.closed = True

    cdef inline bint _stopped(self) noexcept:
        return self.closed or self.next_offset >= self.stop_offset

    cdef inline bint _is_in_time(self) noexcept:
        cdef timespec now
        if self.open_until == INFINITY:
            return True
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now)  # Up to a tick behind, and much cheaper.
        return now.tv_sec + now.tv_nsec * 1e-9 < self.open_until

    cdef inline void _move_to(self, int64_t offset) noexcept:
        self.next_offset = max(self.next_offset, min(offset, self.stop_offset))

    cdef int _raise_damage(self) except -1:
        if self.damage is not None and not self._stopped():
            raise CorruptRecord(
                f"cannot read topic {self.topic!r}, partition {self.partition}, at offset "
                f"{self.next_offset}: {self.damage}. Read it again, or seek past it"
            )
        return 0

    cdef bint _look_ahead(self) except -1:
        """Moves up to the next record to hand out, and says whether there is one."""
        while not self._stopped() and self.damage is None:
            if self.has_ahead:
                self._move_to(self.batch.base_offset + self.ahead.offset_delta)
                return not self._stopped()
            if self.unread_count > 0:
                self._parse_record()
            elif self.unread.size > 0:
                self.damage = "a batch has bytes after its last record"
            elif self.batch is not None and self.next_offset < self.batch.next_offset:
                self._move_to(self.batch.next_offset)
            elif self.batch_end < self.reply.size:
                self._enter_batch()
            else:
                break
        return False

    cdef inline int _parse_record(self) except -1:
        if not (
            take_record(&self.unread, self.batch.base_timestamp, &self.ahead)
            and self.last_offset_delta < self.ahead.offset_delta <= self.batch.last_offset_delta
        ):
            self.damage = "a record is malformed"
            return 0
        self.unread_count -= 1
        self.last_offset_delta = self.ahead.offset_delta
        self.has_ahead = self.batch.base_offset + self.ahead.offset_delta >= self.next_offset
        return 0

    cdef int _enter_batch(self) except -1:
        cdef Py_ssize_t start = self.batch_end
        cdef BatchHeader batch
        cdef Span records
        try:
            batch = verified_header_at(self.reply.start + start, self.reply.size - start)
            expanded = find_records(self.reply.start + start, batch, &records)
        except (CorruptRecord, MessageTooLarge) as error:
            self.damage = str(error)
            return 0
        if self.batch_end != start:
            return 0  # Those calls release the GIL, and a thread that read `position` got ahead.
        if self.batch is not None and batch.base_offset < self.batch.next_offset:
            self.damage = f"a batch goes back to offset {batch.base_offset}"
            return 0
        self.batch = batch
        self.batch_end = start + batch.size
        self.expanded = expanded
        self.unread = records
        self.unread_count = batch.count
        self.last_offset_delta = -1
        if batch.attributes & layout.CONTROL:
            self.unread.size = self.unread_count = 0
        return 0

    cdef inline Record _hand_out(self):
        cdef Record record = Record.__new__(Record)
        record.topic = self.topic
        record.partition = self.partition
        record.offset = self.next_offset
        record.timestamp = self.ahead.timestamp
        record.key = _copy(self.ahead.key)
        record.value = _copy(self.ahead.value)
        record.header_pairs = _header_pairs(self.ahead.headers) if self.ahead.headers.size else ()
        self.has_ahead = False
        self.handed_offset = self.next_offset
        self.next_offset += 1
        return record
