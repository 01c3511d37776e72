"""The body of `Producer.send`: a record goes into its partition's open batch.

It runs on the user's threads and takes no lock: each change runs no Python code, so the GIL makes
it one step. It can also open and grow a batch. A send that needs more (metadata, room in the
buffer, or a full batch sealed) takes the slow path, `RecordAccumulator.send`.
api.py has the manual of `send`, and append.pyi documents the classes here.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int32_t, int64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from mq.client.producer.delivery cimport BulkDelivery, Delivery
from mq.records cimport layout
from mq.records.builder cimport MAX_FRAMING_BYTES, BatchBuilder, encode_headers
from mq.records.partitioner cimport partition_for_raw

from datetime import datetime
from itertools import repeat
from operator import index
from types import GenericAlias

from mq.client.consumer import pending_sends
from mq.client.arguments import timestamp_ms
from mq.protocol.errors import InvalidConfig

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*) except NULL

cdef enum:
    ANY_PARTITION = -1
    MAX_BATCH = 512 << 10
    MIN_BATCH = 1 << 10
    # A thread that sends without pause keeps the GIL from the background thread, so it reads the
    # replies itself this often.
    PUMP_EVERY_MS = 2

# As seconds these lie between 1973 and 2286, and as milliseconds in the first months of 1970.
cdef int64_t LEAST_SECONDS = 100_000_000, MOST_SECONDS = 10_000_000_000
cdef int64_t LAST_MS = 253_402_300_799_999  # The year 9999 ends.

cdef dict active_trackers = pending_sends.active_trackers


cdef struct Field:
    const char* start
    Py_ssize_t size
    Py_buffer* view  # to be released, unless it is NULL


cdef struct Fields:
    Field key, value, headers
    int32_t partition
    int64_t timestamp


cdef inline int _read(object source, Field* field, Py_buffer* view) except -1:
    """Points at the bytes of a key or a value. The caller keeps `source` alive."""
    if type(source) is bytes:
        field.start, field.size = PyBytes_AS_STRING(source), PyBytes_GET_SIZE(source)
    elif source is None:
        field.start, field.size = NULL, 0
    elif isinstance(source, str):
        field.start = PyUnicode_AsUTF8AndSize(source, &field.size)
    else:
        try:
            PyObject_GetBuffer(source, view, PyBUF_SIMPLE)
        except TypeError:
            raise TypeError(
                f"A key or value is bytes, str or None, not {type(source).__name__}. Encode it, "
                "or give the Producer a serializer or a key_serializer."
            ) from None
        except (BufferError, ValueError):
            PyObject_GetBuffer(memoryview(source).tobytes(), view, PyBUF_SIMPLE)  # strided
        field.view = view
        field.start, field.size = <const char*>view.buf, view.len
        if field.start == NULL:
            field.start = b""
    return 0


cdef inline bytes _copy(Field* field):
    return None if field.start == NULL else field.start[: field.size]


@cython.final
cdef class PendingRecord:
    """A record on the slow path, with its own copy of the data."""

    cdef readonly bytes key
    cdef bytes value, headers
    cdef object partition
    cdef int64_t timestamp
    cdef readonly Py_ssize_t size

    def __cinit__(self, bytes value, bytes key, bytes headers, partition, int64_t timestamp):
        self.value, self.key, self.headers = value, key, headers
        self.partition, self.timestamp = partition, timestamp
        self.size = len(value or b"") + len(key or b"") + len(headers)

    def partition_among(self, int32_t partition_count):
        if self.partition is not None or self.key is None:
            return self.partition
        return partition_for_raw(self.key, len(self.key), partition_count)


@cython.final
cdef class OpenBatch:
    cdef readonly BatchBuilder builder
    cdef readonly object result
    cdef readonly Py_ssize_t number
    cdef readonly list pinned

    cdef inline Delivery put(self, Fields* fields):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        delivery.index = self.builder.count
        if not self.builder.append_raw(
            fields.key.start, fields.key.size,
            fields.value.start, fields.value.size,
            fields.headers.start, fields.headers.size,
            fields.timestamp,
        ):
            return None
        if fields.partition != ANY_PARTITION and fields.key.start != NULL:
            self.pinned.append(delivery.index)
        delivery.batch_result = self.result
        delivery.timestamp = fields.timestamp
        return delivery


@cython.final
cdef class BufferBudget:
    cdef readonly Py_ssize_t total_bytes
    cdef Py_ssize_t free_bytes
    cdef public Py_ssize_t share_bytes
    cdef readonly list opened
    cdef public bint sender_is_due, closed

    def __cinit__(self, Py_ssize_t total_bytes):
        self.total_bytes = self.free_bytes = self.share_bytes = total_bytes
        self.opened = []

    def release(self, Py_ssize_t size):
        self.free_bytes += size

    def take_opened(self):
        cdef list empty = []
        taken, self.opened = self.opened, empty
        return taken

    cdef inline bint has_room(self, Py_ssize_t size, bint use_reserve) noexcept:
        # The last eighth is kept for partitions that keep up, so a stuck one cannot take it all.
        cdef Py_ssize_t reserve = 0 if use_reserve else self.total_bytes // 8
        return size <= self.free_bytes - reserve or self.free_bytes == self.total_bytes


cdef inline Py_ssize_t _power_of_two(Py_ssize_t least) noexcept:
    """The pool's buffers come in these sizes, so a batch may as well use all of one."""
    cdef Py_ssize_t size = MIN_BATCH
    while size < least:
        size *= 2
    return size


@cython.final
cdef class TopicBatches:
    cdef BufferBudget budget
    cdef object new_result
    cdef list by_partition, usual_bytes
    cdef public Py_ssize_t sticky, max_record_bytes
    cdef public bint needs_key

    def __cinit__(self, BufferBudget budget not None, new_result):
        self.budget, self.new_result = budget, new_result
        self.by_partition, self.usual_bytes = [], []

    def resize(self, Py_ssize_t count):
        cdef Py_ssize_t added = count - len(self.by_partition)
        self.usual_bytes += [0] * added
        self.by_partition += [None] * added
        del self.by_partition[count:]
        self.sticky = self.sticky % count if count else 0

    def close(self, OpenBatch batch not None):
        if batch.number < len(self.by_partition):
            self.by_partition[batch.number] = None
        usual = self.usual_bytes[batch.number]
        self.usual_bytes[batch.number] = max(batch.builder.size, usual // 2)

    def append(self, PendingRecord record not None, Py_ssize_t number, bint use_reserve):
        cdef Fields fields
        _read(record.key, &fields.key, NULL)
        _read(record.value, &fields.value, NULL)
        _read(record.headers, &fields.headers, NULL)
        fields.partition = ANY_PARTITION if record.partition is None else number
        fields.timestamp = record.timestamp
        return self._make_room(&fields, number, use_reserve)

    cdef inline Delivery put(self, Fields* fields):
        cdef Py_ssize_t count = len(self.by_partition)
        cdef Py_ssize_t number = fields.partition
        cdef bint any_will_do = number == ANY_PARTITION and fields.key.start == NULL and count > 1
        if any_will_do:
            number = self.sticky
        elif number == ANY_PARTITION:
            number = partition_for_raw(fields.key.start, fields.key.size, count) if count > 1 else 0
        if number >= count or _size(fields) > self.max_record_bytes or self.budget.closed:
            return None
        if self.needs_key and fields.key.start == NULL:
            return None
        cdef OpenBatch batch = self.by_partition[number]
        cdef Delivery delivery = None if batch is None else batch.put(fields)
        if delivery is not None or (batch is None and any_will_do):
            return delivery
        return self._make_room(fields, number, False)

    cdef Delivery _make_room(self, Fields* fields, Py_ssize_t number, bint use_reserve):
        """Adds the record to the open batch, doubled if need be, or else to a new one."""
        cdef Py_ssize_t needed = _size(fields) + MAX_FRAMING_BYTES
        cdef Py_ssize_t capacity
        cdef Delivery delivery
        cdef OpenBatch batch = self.by_partition[number]
        if batch is None:
            return self._open(fields, number, use_reserve)
        delivery = batch.put(fields)
        if delivery is not None:
            return delivery
        capacity = _power_of_two(batch.builder.size + needed)
        if not batch.builder.capacity < capacity <= MAX_BATCH:
            return None
        needed = capacity - batch.builder.capacity
        if not self.budget.has_room(needed, use_reserve):
            return None
        batch.builder.grow(capacity)
        self.budget.free_bytes -= needed
        return batch.put(fields)

    cdef Delivery _open(self, Fields* fields, Py_ssize_t number, bint use_reserve):
        cdef Py_ssize_t least = layout.AT_RECORDS + _size(fields) + MAX_FRAMING_BYTES
        cdef Py_ssize_t usual = min(<Py_ssize_t>self.usual_bytes[number], self.budget.share_bytes)
        cdef Py_ssize_t capacity = least
        if least <= MAX_BATCH:
            capacity = _power_of_two(max(least, min(usual, MAX_BATCH)))
        cdef OpenBatch batch = OpenBatch.__new__(OpenBatch)
        batch.number, batch.result = number, self.new_result(number)
        batch.builder, batch.pinned = BatchBuilder(capacity), []
        # Other threads may have run up to here.
        if number >= len(self.by_partition) or self.by_partition[number] is not None:
            return None
        if self.budget.closed or not self.budget.has_room(capacity, use_reserve):
            return None
        self.budget.free_bytes -= capacity
        self.by_partition[number] = batch
        self.budget.opened.append(batch)
        return batch.put(fields)


cdef inline Py_ssize_t _size(Fields* fields) noexcept:
    return fields.key.size + fields.value.size + fields.headers.size


cdef inline int64_t _now_ms() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    return now.tv_sec * 1000 + now.tv_nsec // 1_000_000


cdef int64_t _whole(str name, object number, int64_t most) except -1:
    try:
        if 0 <= index(number) <= most:
            return index(number)
    except TypeError:
        pass
    raise InvalidConfig(f"{name} is a whole number, 0 or more, not {number!r}.")


cdef int64_t _timestamp(object given) except -1:
    if isinstance(given, datetime):
        if (number := timestamp_ms(given)) < 0:
            raise InvalidConfig(f"The timestamp {given.isoformat()} lies before 1970.")
        return number
    try:
        number = index(given)
    except TypeError:
        number = -1
    if number < 0:
        problem = "is not a whole number, 0 or more"
    elif LEAST_SECONDS <= number < MOST_SECONDS:
        problem = "looks like seconds, and would be stored as a day in 1970"
    elif number > LAST_MS:
        problem = "looks like microseconds or nanoseconds, and would lie after the year 9999"
    else:
        return number
    raise InvalidConfig(
        f"The timestamp {given!r} {problem}. Give milliseconds since 1970, or a datetime."
    )


cdef _hold_commits(sent):
    """A consumer must not commit the records that it has just returned before this send is done."""
    for tracker in list(active_trackers):
        if sent not in <set>tracker.noted:
            tracker.note(sent)


cdef paired(values, keys):
    """The arguments of `send_many`, as an iterator of (value, key)."""
    for name, many in ("values", values), ("keys", keys):
        if isinstance(many, (str, bytes, bytearray)):
            raise TypeError(f"{name} is a list, not one {type(many).__name__}. Use send().")
    if keys is None:
        return zip(values, repeat(None))
    values, keys = list(values), list(keys)
    if len(values) != len(keys):
        raise InvalidConfig(f"There are {len(values)} values but {len(keys)} keys.")
    return zip(values, keys)


cdef class Appender:
    def __init__(self, batches_by_topic not None, serializer, key_serializer, send_slowly, pump):
        self.batches_by_topic = batches_by_topic
        self.serializer, self.key_serializer = serializer, key_serializer
        self.send_slowly, self.pump = send_slowly, pump

    @classmethod
    def __class_getitem__(cls, types):
        return GenericAlias(cls, types)

    def send(self, topic, value, key=None, *, headers=None, partition=None, timestamp=None):
        return self._send(topic, value, key, headers, partition, timestamp)

    def send_many(self, topic, values, keys=None):
        cdef BulkDelivery bulk = BulkDelivery.__new__(BulkDelivery)
        for value, key in paired(values, keys):
            bulk.include_last(self._send(topic, value, key, None, None, None))
        return bulk

    cdef _batches_for(self, topic):
        """The batches that a send may add to by itself, if any."""
        return self.batches_by_topic.get(topic)

    cdef _send(self, topic, value, key, headers, partition, timestamp):
        """Returns a `Delivery`, or what `send_slowly` does."""
        cdef Fields fields
        cdef Py_buffer key_view, value_view
        cdef bytes encoded = b"" if headers is None else encode_headers(headers)
        cdef int64_t now_ms = _now_ms()
        cdef Delivery delivery
        cdef TopicBatches batches
        if self.serializer is not None and value is not None:
            value = self.serializer(value)
        if self.key_serializer is not None and key is not None:
            key = self.key_serializer(key)
        fields.partition = (
            ANY_PARTITION if partition is None else _whole("partition", partition, (1 << 31) - 1)
        )
        fields.timestamp = now_ms if timestamp is None else _timestamp(timestamp)
        fields.key.view = fields.value.view = NULL
        try:
            _read(key, &fields.key, &key_view)
            _read(value, &fields.value, &value_view)
            _read(encoded, &fields.headers, NULL)
            batches = self._batches_for(topic)
            delivery = None if batches is None else batches.put(&fields)
            if delivery is None:
                number = None if partition is None else fields.partition
                value, key = _copy(&fields.value), _copy(&fields.key)
        finally:
            if fields.key.view != NULL:
                PyBuffer_Release(&key_view)
            if fields.value.view != NULL:
                PyBuffer_Release(&value_view)

        if delivery is None:
            self.pumped_ms = now_ms
            record = PendingRecord(value, key, encoded, number, fields.timestamp)
            queued = self.send_slowly(topic, record)
            if active_trackers:
                _hold_commits(queued._batch_result if type(queued) is Delivery else queued)
            return queued
        if active_trackers:
            _hold_commits(delivery.batch_result)
        if not 0 <= now_ms - self.pumped_ms < PUMP_EVERY_MS or (
            delivery.index == 0 and not batches.budget.sender_is_due
        ):
            self.pumped_ms = now_ms
            self.pump()
        return delivery
