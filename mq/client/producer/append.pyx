"""The body of `Producer.send`: a record goes into its partition's open batch.

It runs on the user's threads and takes no lock: each change runs no Python code, so the GIL makes
it one step. It also opens, grows and closes batches. A send that needs more (metadata, or room in
the buffer) takes the slow path, `RecordAccumulator.send`.
api.py has the manual of `send`, and append.pyi documents the classes here.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int32_t, int64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from mq.client.net.requests cimport Requests
from mq.client.producer.delivery cimport BulkDelivery, Delivery, new_result
from mq.client.producer.partition_queue cimport PartitionQueue, ProducerBatch
from mq.records cimport layout
from mq.records.builder cimport MAX_FRAMING_BYTES, encode_headers, new_builder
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
    STICKY_TRIES = 32
    # A thread that sends without pause keeps the GIL, or the event loop, from whoever would read
    # the replies. So it lets the session keep up this often.
    KEEP_UP_EVERY_MS = 2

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


cdef inline Delivery _put(ProducerBatch batch, Fields* fields):
    """Adds the record if it fits."""
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.index = batch.builder.count
    if not batch.builder.append_raw(
        fields.key.start, fields.key.size,
        fields.value.start, fields.value.size,
        fields.headers.start, fields.headers.size,
        fields.timestamp,
    ):
        return None
    if fields.partition != ANY_PARTITION and fields.key.start != NULL:
        batch.pinned.append(delivery.index)
    delivery.batch_result = batch.result
    delivery.timestamp = fields.timestamp
    return delivery


@cython.final
cdef class BufferBudget:
    def __cinit__(self, Py_ssize_t total_bytes):
        self.total_bytes = self.free_bytes = self.share_bytes = total_bytes
        self.changed = []

    cdef bint has_room(self, Py_ssize_t size, bint use_reserve) noexcept:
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
    cdef Requests requests
    cdef object name, wait
    cdef list queues
    cdef public Py_ssize_t sticky, max_record_bytes
    cdef public bint needs_key

    def __cinit__(self, name, BufferBudget budget not None, Requests requests not None, wait):
        self.name, self.budget, self.requests, self.wait = name, budget, requests, wait
        self.queues = []

    def set_queues(self, queues):
        cdef list copied = [<PartitionQueue?>queue for queue in queues]
        self.queues, self.sticky = copied, self.sticky % len(copied) if copied else 0

    def append(self, PendingRecord record not None):
        cdef Fields fields
        _read(record.key, &fields.key, NULL)
        _read(record.value, &fields.value, NULL)
        _read(record.headers, &fields.headers, NULL)
        fields.partition = ANY_PARTITION if record.partition is None else record.partition
        fields.timestamp = record.timestamp
        return self.put(&fields)

    cdef inline Delivery put(self, Fields* fields):
        cdef Py_ssize_t count = len(self.queues)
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
        cdef Delivery delivery = self._fill(<PartitionQueue>self.queues[number], fields)
        if delivery is None and any_will_do:
            number = self._move_sticky()
            delivery = self._fill(<PartitionQueue>self.queues[number], fields)
        return self._open(number, fields) if delivery is None else delivery

    cdef inline Delivery _fill(self, PartitionQueue queue, Fields* fields):
        """Adds the record to the open batch, doubled if need be. A full one is closed instead."""
        cdef ProducerBatch batch = queue.filling
        if batch is None:
            return None
        cdef Delivery delivery = _put(batch, fields)
        if delivery is None and self._grow(batch, _size(fields) + MAX_FRAMING_BYTES):
            delivery = _put(batch, fields)
        if delivery is None:
            queue.stop_filling(batch)
            queue.has_full, self.budget.sender_is_due = True, False
            self.budget.changed.append(batch)
        return delivery

    cdef bint _grow(self, ProducerBatch batch, Py_ssize_t needed) except -1:
        cdef Py_ssize_t capacity = _power_of_two(batch.builder.size + needed)
        cdef Py_ssize_t added = capacity - batch.builder.capacity
        if added <= 0 or capacity > MAX_BATCH:
            return False
        if not self.budget.has_room(added, batch.queue.keeps_up()):
            return False
        batch.builder.grow(capacity)
        self.budget.free_bytes -= added
        return True

    cdef Py_ssize_t _move_sticky(self) except -1:
        """The next partition for records without a key. Any that are stuck are passed over."""
        cdef Py_ssize_t count = len(self.queues)
        for _ in range(min(count, <Py_ssize_t>STICKY_TRIES)):
            self.sticky = (self.sticky + 1) % count
            if (<PartitionQueue>self.queues[self.sticky]).is_flowing(self.requests):
                return self.sticky
        # Under a backlog everywhere they take turns.
        self.sticky = (self.sticky + 1) % count
        return self.sticky

    cdef Delivery _open(self, Py_ssize_t number, Fields* fields):
        cdef list queues = self.queues
        cdef PartitionQueue queue = <PartitionQueue>queues[number]
        cdef Py_ssize_t least = layout.AT_RECORDS + _size(fields) + MAX_FRAMING_BYTES
        cdef Py_ssize_t usual = min(queue.usual_bytes, self.budget.share_bytes)
        cdef Py_ssize_t capacity = least
        if least <= MAX_BATCH:
            capacity = _power_of_two(max(least, min(usual, <Py_ssize_t>MAX_BATCH)))
        cdef ProducerBatch batch = ProducerBatch.__new__(ProducerBatch)
        batch.queue, batch.result = queue, new_result(self.name, self.wait, number)
        batch.builder, batch.pinned = new_builder(capacity), []
        # Other threads may have run up to here.
        if self.queues is not queues or queue.filling is not None or self.budget.closed:
            return None
        if not self.budget.has_room(capacity, queue.keeps_up()):
            return None
        self.budget.free_bytes -= capacity
        queue.filling = batch
        self.budget.changed.append(batch)
        return _put(batch, fields)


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
    def __init__(
        self, batches_by_topic not None, serializer, key_serializer, send_slowly, pump, keep_up
    ):
        self.batches_by_topic = batches_by_topic
        self.serializer, self.key_serializer = serializer, key_serializer
        self.send_slowly, self.pump, self.keep_up = send_slowly, pump, keep_up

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
            record = PendingRecord(value, key, encoded, number, fields.timestamp)
            queued = self.send_slowly(topic, record)
            if active_trackers:
                _hold_commits(queued._batch_result if type(queued) is Delivery else queued)
            return queued
        if active_trackers:
            _hold_commits(delivery.batch_result)
        if batches.budget.changed and not batches.budget.sender_is_due:
            self.pump()
        elif not 0 <= now_ms - self.kept_up_ms < KEEP_UP_EVERY_MS:
            self.kept_up_ms = now_ms
            self.keep_up()
        return delivery
