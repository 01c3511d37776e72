"""The bytes of Produce, versions 0 to 8. Records stay where they lie, which kio cannot do.

    request   transactional id (from 3), acks i16, timeout in ms i32,
              topics of (name, partitions of (number i32, records))
    response  topics of (name, partitions of (number i32, error i16, base offset i64,
              append time i64 (from 2), log start offset i64 (from 5),
              record errors and a message (from 8))), throttle time i32 (from 1)

Numbers are big-endian. A text follows its size in 2 bytes, records theirs in 4, and a list its
length in 4; -1 stands for null.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.string cimport memcpy

from mq.records.layout cimport put16, put32, put64

from mq.kafka import limits
from mq.protocol.errors import InvalidRequest

MAX_MESSAGE_BYTES = 1000

cdef Py_ssize_t MAX_ENTRIES = limits.MAX_ENTRIES

cdef enum:
    NULL_SIZE = -1
    NO_APPEND_TIME = -1


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class PartitionRecords:
    def __len__(self):
        return self.size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, True, flags)

    cpdef set_result(
        self, int16_t code, int64_t base_offset, int64_t log_start_offset, str message
    ):
        self.code, self.base_offset, self.log_start_offset = code, base_offset, log_start_offset
        if message is None:
            self.message = None
        else:
            self.message = message.encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore").encode()


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class TopicRecords:
    pass


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class ProduceRequest:
    def __init__(self, BodyReader reader not None, int version):
        self.open(reader, version)

    cdef int open(self, BodyReader reader, int version) except -1:
        self._reader, self.version, self._room, self.topics = reader, version, MAX_ENTRIES, []
        if version >= 3:
            self.transactional_id = self._nullable_text()
        self.acks = reader.int16()
        self.timeout_ms = reader.int32()
        self._topics_left = self._count()
        return 0

    cpdef bint decode(self, Py_ssize_t entries) except -1:
        # Kafka overlooks bytes after the last field, so clients may have come to send some.
        while self._topics_left or self._partitions_left:
            if entries <= 0:
                return False
            entries -= 1
            if self._partitions_left:
                (<TopicRecords>self.topics[-1]).partitions.append(self._partition())
                self._partitions_left -= 1
            else:
                self.topics.append(self._topic())
                self._topics_left -= 1
        self._reader = None
        return True

    cpdef bytes encode_response(self, size_t header_bytes):
        cdef TopicRecords topic
        cdef PartitionRecords records
        cdef const char* name
        cdef int version = self.version
        cdef Py_ssize_t name_bytes = 0, size = header_bytes + 4 + 4 * (version >= 1)
        for topic in self.topics:
            PyUnicode_AsUTF8AndSize(topic.name, &name_bytes)
            size += 2 + name_bytes + 4
            for records in topic.partitions:
                size += _result_bytes(records, version)
        cdef bytes response = PyBytes_FromStringAndSize(NULL, size)
        cdef uint8_t* at = <uint8_t*>PyBytes_AS_STRING(response) + header_bytes
        put32(at, len(self.topics))
        at += 4
        for topic in self.topics:
            name = PyUnicode_AsUTF8AndSize(topic.name, &name_bytes)
            put16(at, name_bytes)
            memcpy(at + 2, name, name_bytes)
            put32(at + 2 + name_bytes, len(topic.partitions))
            at += 2 + name_bytes + 4
            for records in topic.partitions:
                _put_result(at, records, version)
                at += _result_bytes(records, version)
        if version >= 1:
            put32(at, 0)  # No throttle time.
        return response

    cdef Py_ssize_t _count(self) except -1:
        cdef Py_ssize_t count = self._reader.int32()
        if not 0 <= count <= self._room:
            raise InvalidRequest(
                f"A Produce request has a list of {count:,}. It may name {MAX_ENTRIES:,} topics "
                "and partitions in all."
            )
        self._room -= count
        return count

    cdef str _nullable_text(self):
        cdef Py_ssize_t size = self._reader.int16()
        return None if size == NULL_SIZE else self._reader.text(size)

    cdef TopicRecords _topic(self):
        cdef TopicRecords topic = TopicRecords.__new__(TopicRecords)
        topic.name, topic.partitions = self._nullable_text(), []
        if topic.name is None:
            raise InvalidRequest("A Produce request has a topic without a name.")
        self._partitions_left = self._count()
        return topic

    cdef PartitionRecords _partition(self):
        cdef PartitionRecords records = PartitionRecords.__new__(PartitionRecords)
        records.number = self._reader.int32()
        cdef Py_ssize_t size = self._reader.int32()
        records.size = 0 if size == NULL_SIZE else size
        records.start, records._owner = self._reader.take(records.size), self._reader.owner
        return records


cdef Py_ssize_t _result_bytes(PartitionRecords records, int version) except -1:
    cdef Py_ssize_t size = 14 + 8 * (version >= 2) + 8 * (version >= 5)
    if version < 8:
        return size
    return size + 6 + (0 if records.message is None else len(records.message))


cdef int _put_result(uint8_t* at, PartitionRecords records, int version) except -1:
    put32(at, records.number)
    put16(at + 4, records.code)
    put64(at + 6, records.base_offset)
    if version >= 2:
        put64(at + 14, NO_APPEND_TIME)
    if version >= 5:
        put64(at + 22, records.log_start_offset)
    if version >= 8:
        put32(at + 30, 0)  # No errors of single records.
        if records.message is None:
            put16(at + 34, NULL_SIZE)
        else:
            put16(at + 34, len(records.message))
            memcpy(at + 36, <char*>records.message, len(records.message))
    return 0
