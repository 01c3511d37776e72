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

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*)

cdef enum:
    CACHE_LINE_BYTES = 64
    MOST_PREFETCHED_BYTES = 2048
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


# A cursor refers to nothing that could refer to it, so the collector need not track it.
@cython.final
@cython.no_gc
@cython.freelist(128)
cdef class RecordCursor:
    def __init__(self, buffer, str topic not None, int32_t partition, int64_t start_offset):
        cdef BufferView reply = view_readable(buffer)
        _begin(self, reply, Span(reply.start, reply.size), topic, partition, start_offset)

    def __iter__(self):
        return self

    def __next__(self):
        if _look_ahead(self, True) and self.next_offset < self.gate and _is_in_time(self):
            return _hand_out(self)
        _raise_damage(self)
        raise StopIteration

    def take(self, Py_ssize_t n, int64_t max_bytes=INT64_MAX):
        cdef list records = []
        take_into(self, records, n, max_bytes)
        return records

    def skip(self, Py_ssize_t n, int64_t max_bytes=INT64_MAX):
        cdef Py_ssize_t count = 0
        cdef int64_t before = self.handed_bytes
        while count < n and self.handed_bytes - before < max_bytes and _may_go_on(self):
            if not _is_in_time(self):
                break
            _pass(self)
            count += 1
        return count

    def copy(self):
        cdef RecordCursor new = RecordCursor.__new__(RecordCursor)
        new.reply, new.batches = self.reply, self.batches
        new.topic, new.partition = self.topic, self.partition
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
        return position_of(self)

    @property
    def last_offset(self):
        return None if self.handed_offset < 0 else self.handed_offset

    @property
    def exhausted(self):
        return is_exhausted(self)

    def stop_at(self, int64_t offset):
        self.stop_offset = offset

    def keep_window(self, since_ms, int64_t until_ms):
        self.first_timestamp = INT64_MIN if since_ms is None else since_ms
        self.last_timestamp = until_ms - 1

    def close(self):
        self.closed = True


cdef RecordCursor open_cursor(
    BufferView reply, Span batches, str topic, int32_t partition, int64_t start_offset
):
    """A cursor over a part of the reply."""
    cdef RecordCursor cursor = RecordCursor.__new__(RecordCursor)
    _begin(cursor, reply, batches, topic, partition, start_offset)
    return cursor


cdef int64_t position_of(RecordCursor cursor) except? -1:
    _look_ahead(cursor, False)
    return cursor.next_offset


cdef bint is_exhausted(RecordCursor cursor) except -1:
    return not _look_ahead(cursor, False) and (cursor.damage is None or _stopped(cursor))


cdef int take_into(RecordCursor cursor, list records, Py_ssize_t most, int64_t max_bytes) except -1:
    """Fills the list up to `most` records. It raises for damage only if the list stays empty."""
    cdef int64_t before = cursor.handed_bytes
    while len(records) < most and cursor.handed_bytes - before < max_bytes and _may_go_on(cursor):
        records.append(_hand_out(cursor))
    return 0 if records else _raise_damage(cursor)


cdef inline void _begin(
    RecordCursor cursor, BufferView reply, Span batches, str topic, int32_t partition, int64_t start
) noexcept:
    cursor.reply, cursor.batches = reply, batches
    cursor.topic, cursor.partition, cursor.next_offset = topic, partition, start
    cursor.stop_offset = cursor.gate = cursor.last_timestamp = INT64_MAX
    cursor.first_timestamp = INT64_MIN
    cursor.open_until = INFINITY
    cursor.handed_offset = -1


cdef inline bint _stopped(RecordCursor cursor) noexcept:
    return cursor.closed or cursor.next_offset >= cursor.stop_offset


cdef inline bint _may_go_on(RecordCursor cursor) except -1:
    return _look_ahead(cursor, True) and cursor.next_offset < cursor.gate


cdef inline bint _is_in_time(RecordCursor cursor) noexcept:
    cdef timespec now
    if cursor.open_until == INFINITY:
        return True
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now)  # Up to a tick behind, and much cheaper.
    return now.tv_sec + now.tv_nsec * 1e-9 < cursor.open_until


cdef inline void _move_to(RecordCursor cursor, int64_t offset) noexcept:
    cursor.next_offset = max(cursor.next_offset, min(offset, cursor.stop_offset))


cdef int _raise_damage(RecordCursor cursor) except -1:
    if cursor.damage is not None and not _stopped(cursor):
        raise CorruptRecord(
            f"cannot read topic {cursor.topic!r}, partition {cursor.partition}, at offset "
            f"{cursor.next_offset}: {cursor.damage}. Read it again, or seek past it"
        )
    return 0


cdef bint _look_ahead(RecordCursor cursor, bint to_read) except -1:
    """Moves up to the next record to hand out, and says whether there is one.

    Unless it is `to_read` that record, it leaves no further batch expanded: a consumer asks
    for the positions of many cursors at once.
    """
    cdef bint has_expanded = False
    while not _stopped(cursor) and cursor.damage is None:
        if cursor.has_ahead:
            _move_to(cursor, cursor.batch.base_offset + cursor.ahead.offset_delta)
            if has_expanded and not to_read:
                _pack(cursor, is_placed=True)
            return not _stopped(cursor)
        if cursor.is_packed:
            if cursor.is_placed and not to_read:
                return True
            has_expanded = _expand(cursor)
        elif cursor.unread_count > 0:
            _parse_record(cursor)
        elif cursor.unread.size > 0:
            cursor.damage = "a batch has bytes after its last record"
        elif cursor.batch is not None and cursor.next_offset < cursor.batch.next_offset:
            _move_to(cursor, cursor.batch.next_offset)
        elif cursor.batch_end < cursor.batches.size:
            _enter_batch(cursor)
            has_expanded = False
        else:
            cursor.expanded = None
            break
    return False


cdef inline int _parse_record(RecordCursor cursor) except -1:
    if not (
        take_record(&cursor.unread, cursor.batch.base_timestamp, &cursor.ahead)
        and cursor.last_offset_delta < cursor.ahead.offset_delta <= cursor.batch.last_offset_delta
    ):
        cursor.damage = "a record is malformed"
        return 0
    cursor.unread_count -= 1
    cursor.last_offset_delta = cursor.ahead.offset_delta
    cursor.has_ahead = (
        cursor.batch.base_offset + cursor.ahead.offset_delta >= cursor.next_offset
        and cursor.first_timestamp <= cursor.ahead.timestamp <= cursor.last_timestamp
    )
    return 0


cdef int _enter_batch(RecordCursor cursor) except -1:
    cdef Py_ssize_t start = cursor.batch_end
    cdef BatchHeader batch
    try:
        batch = verified_header_at(cursor.batches.start + start, cursor.batches.size - start)
    except (CorruptRecord, MessageTooLarge) as error:
        cursor.damage = str(error)
        return 0
    if cursor.batch_end != start:
        return 0  # That call releases the GIL, and a thread that read `position` got ahead.
    if cursor.batch is not None and batch.base_offset < cursor.batch.next_offset:
        cursor.damage = f"a batch goes back to offset {batch.base_offset}"
        return 0
    cursor.batch = batch
    cursor.batch_end = start + batch.size
    cdef bint has_no_gap = (
        batch.count == <int64_t>batch.last_offset_delta + 1 and cursor.last_timestamp == INT64_MAX
    )
    _pack(cursor, is_placed=has_no_gap and cursor.next_offset < batch.next_offset)
    if batch.attributes & layout.CONTROL or not batch.attributes & layout.CODEC_MASK:
        _expand(cursor)
    elif cursor.is_placed:
        _move_to(cursor, batch.base_offset)
    return 0


cdef inline void _pack(RecordCursor cursor, bint is_placed) noexcept:
    cursor.is_packed, cursor.is_placed, cursor.has_ahead = True, is_placed, False
    cursor.expanded = None


cdef bint _expand(RecordCursor cursor) except -1:
    """Makes the records of the batch readable, and says whether it was this call that did."""
    cdef BatchHeader batch = cursor.batch
    cdef Span records
    cdef Py_ssize_t start = cursor.batch_end - batch.size
    try:
        expanded = find_records(cursor.batches.start + start, batch, &records)
    except (CorruptRecord, MessageTooLarge) as error:
        cursor.damage = str(error)
        return False
    if cursor.batch is not batch or not cursor.is_packed:
        return False  # Another thread got ahead, as above.
    cursor.is_packed = False
    cursor.expanded = expanded
    cursor.unread = records
    cursor.unread_count = batch.count
    cursor.last_offset_delta = -1
    if batch.attributes & layout.CONTROL:
        cursor.unread.size = cursor.unread_count = 0
    return True


cdef inline Record _hand_out(RecordCursor cursor):
    cdef Record record = Record.__new__(Record)
    record.topic = cursor.topic
    record.partition = cursor.partition
    record.offset = cursor.next_offset
    record.timestamp = cursor.ahead.timestamp
    record.key = _copy(cursor.ahead.key)
    record.value = _copy(cursor.ahead.value)
    record.header_pairs = _header_pairs(cursor.ahead.headers) if cursor.ahead.headers.size else ()
    _pass(cursor)
    _prefetch_next(cursor)
    return record


cdef inline void _prefetch_next(RecordCursor cursor) noexcept:
    """Has the next record loaded while the user handles this one, taking it to be of like size."""
    cdef Py_ssize_t size = min(cursor.ahead.value.size, MOST_PREFETCHED_BYTES) + CACHE_LINE_BYTES
    cdef Py_ssize_t at = CACHE_LINE_BYTES
    while at <= size and at < cursor.unread.size:
        prefetch(cursor.unread.start + at)
        at += CACHE_LINE_BYTES


cdef inline void _pass(RecordCursor cursor) noexcept:
    cursor.has_ahead = False
    cursor.handed_offset = cursor.next_offset
    cursor.handed_bytes += _weight(&cursor.ahead)
    cursor.next_offset += 1
