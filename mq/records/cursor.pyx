"""Decoding: the batches of a fetch reply become `Record`s, one at a time."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t
from posix.time cimport CLOCK_MONOTONIC_COARSE, clock_gettime, timespec

from mq.records cimport layout
from mq.records.batch cimport BatchHeader, verified_header_at
from mq.records.compression cimport find_records
from mq.records.framing cimport RawRecord, Span, take_field, take_record, take_varint
from mq.records.memory cimport BufferView, view_readable
from mq.records.record cimport Record

from mq.protocol.errors import CorruptRecord, MessageTooLarge

cdef enum:
    OBJECT_BYTES = 160  # roughly what Python adds to a record, and to each of its headers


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


cdef inline int64_t _weight(RawRecord* record) noexcept:
    cdef Span headers = record.headers
    cdef int64_t count = 0
    take_varint(&headers, 32, &count)
    return record.key.size + record.value.size + record.headers.size + (1 + count) * OBJECT_BYTES


@cython.final
cdef class RecordCursor:
    cdef BufferView reply
    cdef str topic
    cdef int32_t partition
    cdef int64_t next_offset, stop_offset
    cdef int64_t first_timestamp, last_timestamp
    cdef public int64_t gate
    cdef public double open_until
    cdef int64_t handed_offset
    cdef readonly int64_t handed_bytes
    cdef bint closed
    cdef str damage  # what is wrong at `next_offset`, once that is known

    # The batch being read.
    cdef BatchHeader batch
    cdef Py_ssize_t batch_end  # its end in the reply
    cdef bint is_packed  # it is compressed, and stays so until a record is wanted
    cdef bint is_placed  # although it is packed, a record is known to lie at `next_offset`
    cdef bytes expanded  # holds `unread` if the batch is compressed
    cdef Span unread
    cdef int32_t unread_count
    cdef int64_t last_offset_delta

    # The record to hand out next, parsed but not yet copied.
    cdef bint has_ahead
    cdef RawRecord ahead

    def __init__(self, buffer, str topic not None, int32_t partition, int64_t start_offset):
        self.reply = view_readable(buffer)
        self.topic = topic
        self.partition = partition
        self.next_offset = start_offset
        self.stop_offset = self.gate = self.last_timestamp = INT64_MAX
        self.first_timestamp = INT64_MIN
        self.open_until = INFINITY
        self.handed_offset = -1

    def __iter__(self):
        return self

    def __next__(self):
        if self._look_ahead(True) and self.next_offset < self.gate and self._is_in_time():
            return self._hand_out()
        self._raise_damage()
        raise StopIteration

    def take(self, Py_ssize_t n, int64_t max_bytes=INT64_MAX):
        cdef list records = []
        cdef int64_t before = self.handed_bytes
        while len(records) < n and self.handed_bytes - before < max_bytes and self._may_go_on():
            records.append(self._hand_out())
        if not records:
            self._raise_damage()
        return records

    def skip(self, Py_ssize_t n, int64_t max_bytes=INT64_MAX):
        cdef Py_ssize_t count = 0
        cdef int64_t before = self.handed_bytes
        while count < n and self.handed_bytes - before < max_bytes and self._may_go_on():
            if not self._is_in_time():
                break
            self._pass()
            count += 1
        return count

    def copy(self):
        cdef RecordCursor new = RecordCursor.__new__(RecordCursor)
        new.reply, new.topic, new.partition = self.reply, self.topic, self.partition
        new.next_offset, new.stop_offset = self.next_offset, self.stop_offset
        new.gate, new.open_until, new.handed_offset = self.gate, self.open_until, -1
        new.first_timestamp, new.last_timestamp = self.first_timestamp, self.last_timestamp
        new.closed, new.damage = self.closed, self.damage
        new.batch, new.batch_end, new.expanded = self.batch, self.batch_end, self.expanded
        new.is_packed, new.is_placed = self.is_packed, self.is_placed
        new.unread, new.unread_count = self.unread, self.unread_count
        new.last_offset_delta = self.last_offset_delta
        new.has_ahead, new.ahead = self.has_ahead, self.ahead
        return new

    @property
    def position(self):
        self._look_ahead(False)
        return self.next_offset

    @property
    def last_offset(self):
        return None if self.handed_offset < 0 else self.handed_offset

    @property
    def exhausted(self):
        return not self._look_ahead(False) and (self.damage is None or self._stopped())

    def stop_at(self, int64_t offset):
        self.stop_offset = offset

    def keep_window(self, since_ms, int64_t until_ms):
        self.first_timestamp = INT64_MIN if since_ms is None else since_ms
        self.last_timestamp = until_ms - 1

    def close(self):
        self.closed = True

    cdef inline bint _stopped(self) noexcept:
        return self.closed or self.next_offset >= self.stop_offset

    cdef inline bint _may_go_on(self) except -1:
        return self._look_ahead(True) and self.next_offset < self.gate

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

    cdef bint _look_ahead(self, bint to_read) except -1:
        """Moves up to the next record to hand out, and says whether there is one.

        Unless it is `to_read` that record, it leaves no further batch expanded: a consumer asks
        for the positions of many cursors at once.
        """
        cdef bint has_expanded = False
        while not self._stopped() and self.damage is None:
            if self.has_ahead:
                self._move_to(self.batch.base_offset + self.ahead.offset_delta)
                if has_expanded and not to_read:
                    self._pack(is_placed=True)
                return not self._stopped()
            if self.is_packed:
                if self.is_placed and not to_read:
                    return True
                has_expanded = self._expand()
            elif self.unread_count > 0:
                self._parse_record()
            elif self.unread.size > 0:
                self.damage = "a batch has bytes after its last record"
            elif self.batch is not None and self.next_offset < self.batch.next_offset:
                self._move_to(self.batch.next_offset)
            elif self.batch_end < self.reply.size:
                self._enter_batch()
                has_expanded = False
            else:
                self.expanded = None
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
        self.has_ahead = (
            self.batch.base_offset + self.ahead.offset_delta >= self.next_offset
            and self.first_timestamp <= self.ahead.timestamp <= self.last_timestamp
        )
        return 0

    cdef int _enter_batch(self) except -1:
        cdef Py_ssize_t start = self.batch_end
        cdef BatchHeader batch
        try:
            batch = verified_header_at(self.reply.start + start, self.reply.size - start)
        except (CorruptRecord, MessageTooLarge) as error:
            self.damage = str(error)
            return 0
        if self.batch_end != start:
            return 0  # That call releases the GIL, and a thread that read `position` got ahead.
        if self.batch is not None and batch.base_offset < self.batch.next_offset:
            self.damage = f"a batch goes back to offset {batch.base_offset}"
            return 0
        self.batch = batch
        self.batch_end = start + batch.size
        cdef bint has_no_gap = (
            batch.count == <int64_t>batch.last_offset_delta + 1 and self.last_timestamp == INT64_MAX
        )
        self._pack(is_placed=has_no_gap and self.next_offset < batch.next_offset)
        if batch.attributes & layout.CONTROL or not batch.attributes & layout.CODEC_MASK:
            self._expand()
        elif self.is_placed:
            self._move_to(batch.base_offset)
        return 0

    cdef inline void _pack(self, bint is_placed) noexcept:
        self.is_packed, self.is_placed, self.has_ahead = True, is_placed, False
        self.expanded = None

    cdef bint _expand(self) except -1:
        """Makes the records of the batch readable, and says whether it was this call that did."""
        cdef BatchHeader batch = self.batch
        cdef Span records
        try:
            expanded = find_records(self.reply.start + self.batch_end - batch.size, batch, &records)
        except (CorruptRecord, MessageTooLarge) as error:
            self.damage = str(error)
            return False
        if self.batch is not batch or not self.is_packed:
            return False  # Another thread got ahead, as above.
        self.is_packed = False
        self.expanded = expanded
        self.unread = records
        self.unread_count = batch.count
        self.last_offset_delta = -1
        if batch.attributes & layout.CONTROL:
            self.unread.size = self.unread_count = 0
        return True

    cdef inline Record _hand_out(self):
        cdef Record record = Record.__new__(Record)
        record.topic = self.topic
        record.partition = self.partition
        record.offset = self.next_offset
        record.timestamp = self.ahead.timestamp
        record.key = _copy(self.ahead.key)
        record.value = _copy(self.ahead.value)
        record.header_pairs = _header_pairs(self.ahead.headers) if self.ahead.headers.size else ()
        self._pass()
        return record

    cdef inline void _pass(self) noexcept:
        self.has_ahead = False
        self.handed_offset = self.next_offset
        self.handed_bytes += _weight(&self.ahead)
        self.next_offset += 1
