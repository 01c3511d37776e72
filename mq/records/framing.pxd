# The one parser of records, so that whatever a shard accepts, a consumer can read.
#
# Each `take_` function consumes the front of a span, and is false if the bytes are malformed.
# None of them reads outside the span.

from cpython.exc cimport PyErr_Clear
from cpython.ref cimport Py_XDECREF, PyObject
from libc.stdint cimport int64_t, uint8_t, uint64_t

from mq.records.layout cimport add_overflows

cdef extern from "Python.h":
    PyObject* try_decode "PyUnicode_DecodeUTF8"(const char*, Py_ssize_t, const char*)

cdef struct Span:
    const uint8_t* start  # NULL for a null key or value
    Py_ssize_t size

cdef struct RawRecord:
    int64_t offset_delta
    int64_t timestamp
    Span key
    Span value
    Span headers  # as `encode_headers` gives them: empty when there are none


cdef inline void skip(Span* rest, Py_ssize_t size) noexcept nogil:
    rest.start += size
    rest.size -= size


cdef inline bint take_varint(Span* rest, int width_bits, int64_t* number) noexcept nogil:
    cdef uint64_t bits = 0
    cdef uint64_t byte
    cdef int shift = 0
    while rest.size > 0:
        byte = rest.start[0]
        skip(rest, 1)
        if width_bits - shift < 7 and byte >> (width_bits - shift):
            return False
        bits |= (byte & 0x7F) << shift
        if byte < 0x80:
            number[0] = <int64_t>(bits >> 1) ^ -<int64_t>(bits & 1)
            return True
        shift += 7
    return False


cdef inline bint take_field(Span* rest, Span* field) noexcept nogil:
    """A size, then that many bytes."""
    cdef int64_t size = 0
    if not take_varint(rest, 32, &size) or size < -1 or size > rest.size:
        return False
    if size == -1:
        field.start, field.size = NULL, 0
    else:
        field.start, field.size = rest.start, size
        skip(rest, size)
    return True


cdef inline bint is_utf8(Span text) noexcept:
    cdef PyObject* decoded
    cdef Py_ssize_t i
    for i in range(text.size):
        if text.start[i] >= 0x80:
            decoded = try_decode(<const char*>text.start, text.size, NULL)
            if decoded == NULL:
                PyErr_Clear()
                return False
            Py_XDECREF(decoded)
            break
    return True


cdef inline bint take_headers(Span* rest, Span* headers) noexcept:
    cdef int64_t count = 0
    cdef Span name, value
    headers.start, headers.size = rest.start, 0
    if not take_varint(rest, 32, &count) or count < 0:
        return False
    while count > 0:
        if not (take_field(rest, &name) and name.start != NULL and is_utf8(name)):
            return False
        if not take_field(rest, &value):
            return False
        headers.size = rest.start - headers.start
        count -= 1
    return True


cdef inline bint take_up_to_headers(
    Span* rest, int64_t base_timestamp, RawRecord* record, Span* body
) noexcept nogil:
    """Consumes a whole record, but leaves its headers unparsed in `body`."""
    cdef int64_t timestamp_delta = 0
    # The unused byte must be 0: kafka-python reads it as a varint, and others as a byte.
    if not take_field(rest, body) or body.size == 0 or body.start[0] != 0:
        return False
    skip(body, 1)
    return (
        take_varint(body, 64, &timestamp_delta)
        and not add_overflows(base_timestamp, timestamp_delta, &record.timestamp)
        and take_varint(body, 32, &record.offset_delta)
        and take_field(body, &record.key)
        and take_field(body, &record.value)
    )


cdef inline bint take_record(Span* rest, int64_t base_timestamp, RawRecord* record) noexcept:
    cdef Span body
    return (
        take_up_to_headers(rest, base_timestamp, record, &body)
        and take_headers(&body, &record.headers)
        and body.size == 0
    )
