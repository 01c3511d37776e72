"""The header that begins every message between a client and a node.

A message is one ZeroMQ frame with the header, then the body, cut into any number of frames:

    0      2         3      4            8       10       12          16
    | "mq" | version | kind | request id | route | unused | body size |

Numbers are little-endian. A reply repeats its request's id and route, and its kind unless that
is `ERROR`.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer

import struct
from enum import IntEnum

import msgspec

from mq.protocol.errors import Failure, InvalidRequest, MessageTooLarge, UnsupportedVersion
from mq.protocol.limits import MAX_BODY_BYTES, MAX_CONTROL_BYTES

cdef enum:
    _VERSION = 2

Buffer = bytes | bytearray | memoryview

VERSION = _VERSION
HEADER_BYTES = HEADER_SIZE
ROUTER = ROUTE_ROUTER
COORDINATOR = ROUTE_COORDINATOR


class Kind(IntEnum):
    ERROR = KIND_ERROR
    PRODUCE = KIND_PRODUCE
    FETCH = KIND_FETCH
    CONTROL = KIND_CONTROL
    COORDINATOR_PRODUCE = KIND_COORDINATOR_PRODUCE
    SENDFILE_FETCH = KIND_SENDFILE_FETCH


cdef tuple kinds = tuple(Kind)  # by their codes
cdef uint32_t max_body_bytes = MAX_BODY_BYTES, max_control_bytes = MAX_CONTROL_BYTES


cdef inline uint32_t _get(const uint8_t* at) noexcept:
    return at[0] | at[1] << 8 | at[2] << 16 | <uint32_t>at[3] << 24


cdef inline void _put(uint8_t* at, uint32_t number) noexcept:
    at[0], at[1], at[2], at[3] = number, number >> 8, number >> 16, number >> 24


@cython.final
@cython.freelist(256)
cdef class Header:
    def __init__(self, uint8_t kind, uint32_t request_id, uint16_t route, uint32_t body_bytes):
        self.code, self.request_id, self.route = kind, request_id, route
        self.body_bytes = body_bytes

    @property
    def kind(self):
        return kinds[self.code]

    def __eq__(self, other):
        return isinstance(other, Header) and self.encode() == (<Header>other).encode()

    def __hash__(self):
        return hash(self.encode())

    def __repr__(self):
        return f"Header({self.code}, {self.request_id}, {self.route}, {self.body_bytes})"

    cdef void write(self, uint8_t* target) noexcept:
        self.write_reply(target, self.body_bytes)

    cdef void write_reply(self, uint8_t* target, uint32_t body_bytes) noexcept:
        target[0], target[1], target[2], target[3] = c"m", c"q", _VERSION, self.code
        _put(target + 4, self.request_id)
        _put(target + 8, self.route)
        _put(target + 12, body_bytes)

    cpdef bytes encode(self):
        return self.reply(self.body_bytes)

    cpdef bytes reply(self, uint32_t body_bytes):
        cdef uint8_t[HEADER_SIZE] encoded
        self.write_reply(encoded, body_bytes)
        return encoded[:HEADER_SIZE]

    def refusal(self, error):
        body = msgspec.json.encode(Failure.of(error))
        return new_header(KIND_ERROR, self.request_id, self.route, len(body)).encode(), body

    cpdef check_size(self):
        cdef bint has_batches = self.code == KIND_PRODUCE or self.code == KIND_COORDINATOR_PRODUCE
        cdef uint32_t limit = max_body_bytes if has_batches else max_control_bytes
        if self.body_bytes > limit:
            raise MessageTooLarge(
                f"A request of {self.body_bytes:,} bytes is above the limit of {limit:,}. "
                "Send less at a time."
            )


cdef Header new_header(uint8_t code, uint32_t request_id, uint16_t route, uint32_t body_bytes):
    cdef Header header = Header.__new__(Header)
    header.code, header.request_id, header.route = code, request_id, route
    header.body_bytes = body_bytes
    return header


UNREADABLE = new_header(KIND_ERROR, 0, ROUTE_ROUTER, 0)


cdef Header read_header(const uint8_t* start, Py_ssize_t size):
    if size != HEADER_SIZE or start[0] != c"m" or start[1] != c"q":
        raise InvalidRequest("The message does not begin with an mq header. Use an mq client.")
    cdef uint8_t version = start[2], code = start[3]
    if version != _VERSION:
        raise UnsupportedVersion(
            f"The message is in wire version {version}, and this release speaks {VERSION}. "
            "Upgrade the older side."
        )
    if code >= len(kinds):
        raise InvalidRequest(f"There is no message kind {code}. Upgrade the older side.")
    return new_header(code, _get(start + 4), <uint16_t>_get(start + 8), _get(start + 12))


def decode_header(frame):
    cdef Py_buffer view
    PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
    try:
        return read_header(<const uint8_t*>view.buf, view.len)
    finally:
        PyBuffer_Release(&view)


def decode_json(body, decoder):
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The message is malformed: {str(error)[:200]!r}") from None


_FAILURE = msgspec.json.Decoder(Failure)


def decode_error(body):
    return decode_json(body, _FAILURE).error()


def unpack(layout, body, position=0):
    try:
        return layout.unpack_from(body, position)
    except struct.error:
        raise _cut_short(body) from None


def take(body, position, size):
    if position + size > len(body):
        raise _cut_short(body)
    return body[position : position + size]


cdef _cut_short(body):
    return InvalidRequest(f"The message ends at byte {len(body):,}, inside one of its fields.")
