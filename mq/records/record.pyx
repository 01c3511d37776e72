"""The record that a consumer hands to its user."""

cimport cython

from types import GenericAlias

import msgspec


cdef tuple _fields(record):
    return (
        record.topic,
        record.partition,
        record.offset,
        record.timestamp,
        record.key,
        record.value,
        (<Record>record).header_pairs,
    )


# A record holds only text and bytes, so it is in no cycle and the collector need not track it.
@cython.no_gc
@cython.freelist(64)
cdef class Record:
    """Record(topic="", partition=0, offset=0, timestamp=0, key=None, value=None, headers=())

    One message, as read from a partition. To test a handler, make one yourself:
    `Record("orders", value=b"paid")`.
    """

    def __init__(
        self,
        str topic not None="",
        int32_t partition=0,
        int64_t offset=0,
        int64_t timestamp=0,
        key=None,
        value=None,
        headers=(),
    ):
        self.topic = topic
        self.partition = partition
        self.offset = offset
        self.timestamp = timestamp
        self.key = key
        self.value = value
        pairs = headers.items() if hasattr(headers, "items") else headers
        self.header_pairs = tuple([(name, content) for name, content in pairs])

    @property
    def headers(self):
        """A list of (name, bytes or None) pairs, in the order sent. Names may repeat."""
        return list(self.header_pairs)

    @property
    def raw(self):
        """The record as it is stored, with its key and value as bytes."""
        return self

    def json(self):
        """The stored value parsed as JSON, or None if there is none. Bad JSON is a `ValueError`."""
        if self.value is None:
            return None
        try:
            return msgspec.json.decode(self.value)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(
                f"the value at offset {self.offset} of topic {self.topic!r}, "
                f"partition {self.partition}, cannot be read as JSON: {error}"
            ) from None

    @classmethod
    def __class_getitem__(cls, types):
        return GenericAlias(cls, types)

    def __eq__(self, other):
        if not isinstance(other, Record):
            return NotImplemented
        return _fields(self) == _fields(other)

    def __hash__(self):
        return hash((self.topic, self.partition, self.offset))

    def __reduce__(self):
        return Record, _fields(self)

    def __repr__(self):
        *_, key, value, _ = _fields(self)
        return (
            f"Record(topic={self.topic!r}, partition={self.partition}, offset={self.offset}, "
            f"timestamp={self.timestamp}, key={key!r}, value={value!r}, "
            f"headers={self.headers!r})"
        )


class _Deserialized(Record):
    """Its slots hide the stored key and value. They may be in cycles, so the collector sees it."""

    __slots__ = ("key", "value")

    @property
    def raw(self):
        return _copy(self, Record.__new__(Record))

    def __reduce__(self):
        return deserialized, (self.raw, self.key, self.value)


def deserialized(Record raw not None, key, value):
    record = _copy(raw, _Deserialized.__new__(_Deserialized))
    record.key, record.value = key, value
    return record


cdef object _copy(Record stored, Record new):
    new.topic, new.partition, new.offset = stored.topic, stored.partition, stored.offset
    new.timestamp, new.header_pairs = stored.timestamp, stored.header_pairs
    new.key, new.value = stored.key, stored.value
    return new
