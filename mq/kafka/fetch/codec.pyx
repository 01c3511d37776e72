"""Fetch requests and responses, versions 4 to 11. Records are never copied out of their files.

    request   replica id i32, wait in ms i32, fewest bytes i32, most bytes i32, isolation i8,
              session id i32 and epoch i32 (from 7),
              topics of (name, partitions of (number i32, leader epoch i32 (from 9), offset i64,
              log start offset i64 (from 5), most bytes i32)),
              forgotten topics of (name, numbers) (from 7), rack (from 11)
    response  throttle time i32, error i16 and session id i32 (from 7),
              topics of (name, partitions of (number i32, error i16, high watermark i64,
              last stable offset i64, log start offset i64 (from 5), aborted transactions,
              preferred replica i32 (from 11), records))
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from mq.kafka.body_reader cimport BodyReader
from mq.kafka.call cimport size_of
from mq.records.layout cimport get64, put16, put32, put64

from mq.protocol.errors import InvalidRequest
from mq.protocol.limits import MAX_TOPIC_NAME_LENGTH

VERSIONS = range(4, 12)

cdef enum:
    NO_EPOCH = -1
    NO_PREFERRED_REPLICA = -1
    MOST_JOINED_BYTES = 32 << 10


@cython.final
@cython.freelist(256)
cdef class FetchPosition:
    pass


cdef FetchPosition new_position(int32_t leader_epoch, int64_t offset, int32_t max_bytes):
    cdef FetchPosition position = FetchPosition.__new__(FetchPosition)
    position.leader_epoch, position.offset, position.max_bytes = leader_epoch, offset, max_bytes
    return position


@cython.final
cdef class FetchRequest:
    pass


@cython.final
@cython.freelist(256)
cdef class FetchedPartition:
    def __init__(self, str topic not None, number, code, offsets, list records not None):
        self.topic, self.number, self.code = topic, number, code
        self.offsets, self.records = offsets, records


def decode_request(BodyReader reader not None, int version):
    cdef FetchRequest request = _read_opening(reader, version)
    cdef int32_t number
    cdef Py_ssize_t _topic, _partition
    for _topic in range(_read_count(reader)):
        yield
        name = _read_name(reader)
        for _partition in range(_read_count(reader)):
            yield
            number = reader.int32()
            request.partitions[name, number] = _read_position(reader, version)
    for _topic in range(_read_count(reader) if version >= 7 else 0):
        yield
        name = _read_name(reader)
        for _partition in range(_read_count(reader)):
            yield
            request.forgotten.append((name, reader.int32()))
    return request  # The rack is not read: only leaders serve.


cdef FetchRequest _read_opening(BodyReader reader, int version):
    cdef FetchRequest request = FetchRequest.__new__(FetchRequest)
    reader.take(4)  # The replica id: followers do not come this way.
    request.max_wait_ms = reader.int32()
    request.min_bytes = reader.int32()
    request.max_bytes = reader.int32()
    cdef int isolation = <signed char>reader.take(1)[0]
    if isolation not in (0, 1):
        raise InvalidRequest(f"A fetch has an isolation level of 0 or 1, not {isolation}.")
    request.committed = isolation
    request.session_id = reader.int32() if version >= 7 else NO_SESSION
    request.session_epoch = reader.int32() if version >= 7 else NO_SESSION_EPOCH
    request.partitions, request.forgotten = {}, []
    return request


cdef Py_ssize_t _read_count(BodyReader reader) except -1:
    cdef Py_ssize_t count = reader.int32()
    if count < 0:
        raise InvalidRequest(f"A fetch has a list of {count} entries.")
    return count


cdef str _read_name(BodyReader reader):
    cdef Py_ssize_t size = reader.int16()
    if not 0 <= size <= MAX_TOPIC_NAME_LENGTH:
        raise InvalidRequest(f"A fetch has a topic name of {size} bytes.")
    return reader.text(size)


cdef FetchPosition _read_position(BodyReader reader, int version):
    cdef int32_t leader_epoch = reader.int32() if version >= 9 else NO_EPOCH
    cdef int64_t offset = get64(reader.take(16 if version >= 5 else 8))
    return new_position(leader_epoch, offset, reader.int32())


@cython.final
cdef class _Response:
    """Fields and small records are joined. Larger records are parts of their own."""

    cdef list parts
    cdef bytearray joined  # The last of the parts, if more may join it.

    cdef uint8_t* extend(self, Py_ssize_t size) except NULL:
        if self.joined is None:
            self.joined = bytearray()
            self.parts.append(self.joined)
        cdef Py_ssize_t length = len(self.joined)
        if PyByteArray_Resize(self.joined, length + size) < 0:
            raise MemoryError
        return <uint8_t*>PyByteArray_AS_STRING(self.joined) + length

    cdef int add_topic(self, bytes name, Py_ssize_t partitions) except -1:
        put16(self.extend(2), len(name))
        memcpy(self.extend(len(name)), <char*>name, len(name))
        put32(self.extend(4), partitions)
        return 0

    cdef int add_partition(self, FetchedPartition fetched, int version) except -1:
        cdef Py_ssize_t size = 0
        for piece in fetched.records:
            size += size_of(piece)
        cdef uint8_t* at = self.extend(30 + 8 * (version >= 5) + 4 * (version >= 11))
        put32(at, fetched.number)
        put16(at + 4, fetched.code)
        put64(at + 6, fetched.offsets.high_watermark)
        put64(at + 14, fetched.offsets.stable_offset)
        at += 22
        if version >= 5:
            put64(at, fetched.offsets.start_offset)
            at += 8
        put32(at, 0)  # The shard takes aborted records out, so a client has none to skip.
        if version >= 11:
            at += 4
            put32(at, NO_PREFERRED_REPLICA)
        put32(at + 4, size)
        for piece in fetched.records:
            if type(piece) is bytes and len(<bytes>piece) <= MOST_JOINED_BYTES:
                memcpy(self.extend(len(<bytes>piece)), <char*>piece, len(<bytes>piece))
            else:
                self.parts.append(piece)
                self.joined = None
        return 0


def encode_response(int version, int32_t session_id, list partitions not None, int16_t code=0):
    cdef _Response response = _Response.__new__(_Response)
    cdef FetchedPartition fetched
    cdef list topics = [], neighbours = None
    for fetched in partitions:
        if neighbours is None or fetched.topic != (<FetchedPartition>neighbours[0]).topic:
            yield
            neighbours = []
            topics.append(neighbours)
        neighbours.append(fetched)
    response.parts = []
    put32(response.extend(4), 0)  # No throttle time.
    if version >= 7:
        put16(response.extend(2), code)
        put32(response.extend(4), session_id)
    put32(response.extend(4), len(topics))
    for neighbours in topics:
        response.add_topic((<FetchedPartition>neighbours[0]).topic.encode(), len(neighbours))
        for fetched in neighbours:
            yield
            response.add_partition(fetched, version)
    return response.parts
