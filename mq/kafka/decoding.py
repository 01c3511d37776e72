"""Reads a request into kio's classes, from the fields that those declare.

kio's own reader is unsafe on untrusted bytes. It allocates for an array's count before it reads, so
four bytes abort the process. It also refuses unknown tagged fields, and lets null stand for any
array.
"""

import struct
from collections.abc import Callable
from dataclasses import MISSING, Field, fields, is_dataclass
from datetime import timedelta
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin
from uuid import UUID

from kio.schema.errors import ErrorCode

from mq.kafka.limits import MAX_ENTRIES
from mq.kafka.pacing import Steps
from mq.protocol.errors import InvalidRequest

T = TypeVar("T")

_NUMBERS = {
    kafka_type: struct.Struct(f">{code}")
    for kafka_type, code in {
        "bool": "?",
        "int8": "b",
        "int16": "h",
        "int32": "i",
        "int64": "q",
        "uint16": "H",
        "float64": "d",
    }.items()
}
_INT16, _INT32, _INT64 = _NUMBERS["int16"], _NUMBERS["int32"], _NUMBERS["int64"]
_LONGEST_MS = 1 << 53
_MAX_STRING_BYTES = (1 << 15) - 1

_BLANKS: dict[str, object] = {
    "bool": False,
    "string": "",
    "bytes": b"",
    "error_code": ErrorCode.none,
    "timedelta_i32": timedelta(),
    "timedelta_i64": timedelta(),
    "uuid": None,
}


class _Cursor:
    def __init__(self, body: memoryview, position: int = 0) -> None:
        self.position = position
        self._body = body
        self._entries_left = MAX_ENTRIES

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._body):
            raise InvalidRequest("Its request ends inside a field.")
        return self._body[start : self.position]

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 35, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise InvalidRequest("Its request has a varint of more than 5 bytes.")

    def entries(self, count: int) -> range:
        self._entries_left -= count
        if self._entries_left < 0:
            raise InvalidRequest(f"Its request lists more than {MAX_ENTRIES:,} things.")
        return range(count)

    def skip_tagged_fields(self) -> None:
        """All are optional, and no request that is served here has one that matters."""
        for _ in self.entries(self.varint()):
            self.varint()
            self.take(self.varint())


_Reader = Callable[[_Cursor], Any]
_StepReader = Callable[[_Cursor], Steps[Any]]


class FieldShape(NamedTuple):
    item: Any
    is_array: bool
    is_nullable: bool


def decode(body: memoryview, sent: type[Any], wanted: type[T]) -> Steps[T]:
    """Read the version `sent` as the version `wanted`, by the names of their fields."""
    versions: Any = sent, wanted
    return _entity_reader(*versions)(_Cursor(body))


def skip_tagged_fields(header: memoryview, position: int) -> int:
    cursor = _Cursor(header, position)
    cursor.skip_tagged_fields()
    return cursor.position


def blanks(entity: type[Any]) -> dict[str, object]:
    """What Kafka takes each field to be when it is absent."""
    return {field.name: _blank(field) for field in fields(entity)}


def _blank(field: Field[Any]) -> object:
    if field.default is not MISSING:
        return field.default
    shape = shape_of(field)
    if shape.is_array:
        return ()
    if is_dataclass(shape.item):
        return shape.item(**blanks(shape.item))  # type: ignore[arg-type, operator]
    return None if shape.is_nullable else _BLANKS.get(field.metadata["kafka_type"], 0)


def shape_of(field: Field[Any]) -> FieldShape:
    hint: Any = field.type
    is_nullable = get_origin(hint) is UnionType
    if is_nullable:
        (hint,) = set(get_args(hint)) - {NoneType}
    is_array = get_origin(hint) is tuple
    return FieldShape(get_args(hint)[0] if is_array else hint, is_array, is_nullable)


@cache
def _entity_reader(sent: Any, wanted: Any) -> _StepReader:
    flexible = sent.__flexible__
    targets = {field.name: field for field in fields(wanted)}
    readers = [
        (field.name, *_field_reader(field, targets.get(field.name, field), flexible))
        for field in fields(sent)
        if "tag" not in field.metadata
    ]
    absent = blanks(wanted)

    def read(cursor: _Cursor) -> Steps[Any]:
        values = absent.copy()
        for name, read_field, has_steps in readers:
            value = (yield from read_field(cursor)) if has_steps else read_field(cursor)
            if name in values:
                values[name] = value
        if flexible:
            cursor.skip_tagged_fields()
        return wanted(**values)

    return read


def _field_reader(field: Field[Any], target: Field[Any], flexible: bool) -> tuple[_Reader, bool]:
    """The reader, and whether it returns steps."""
    shape, is_entity = shape_of(field), "kafka_type" not in field.metadata
    read_item: _Reader
    if is_entity:
        read_item = _entity_reader(shape.item, shape_of(target).item)
    else:
        is_nullable = shape.is_nullable and not shape.is_array
        read_item = _primitive_reader(field, flexible, is_nullable)
    if not shape.is_array:
        return read_item, is_entity
    read_count = _sized(field, None if flexible else _INT32, shape.is_nullable, _Cursor.entries)

    def read_array(cursor: _Cursor) -> Steps[Any]:
        if (entries := read_count(cursor)) is None:
            return None
        items = []
        for _ in entries:
            items.append((yield from read_item(cursor)) if is_entity else read_item(cursor))
            yield
        return tuple(items)

    return read_array, True


def _primitive_reader(field: Field[Any], flexible: bool, is_nullable: bool) -> _Reader:
    match kafka_type := field.metadata["kafka_type"]:
        case "string":
            return _sized(field, None if flexible else _INT16, is_nullable, _text)
        case "bytes":
            layout = None if flexible else _INT32
            return _sized(field, layout, is_nullable, lambda cursor, size: bytes(cursor.take(size)))
        case "timedelta_i32":
            return lambda cursor: _duration(cursor.number(_INT32))
        case "timedelta_i64":
            return lambda cursor: _duration(cursor.number(_INT64))
        case "uuid":
            return lambda cursor: UUID(bytes=bytes(cursor.take(16)))
        case _:
            number = _NUMBERS[kafka_type]
            return lambda cursor: cursor.number(number)


def _sized(
    field: Field[Any],
    layout: struct.Struct | None,
    is_nullable: bool,
    read: Callable[[_Cursor, int], Any],
) -> _Reader:
    """Without a layout the size is compact: a varint, one above it."""

    def read_sized(cursor: _Cursor) -> Any:
        size = cursor.number(layout) if layout else cursor.varint() - 1
        if size >= 0:
            return read(cursor, size)
        if not is_nullable:
            raise InvalidRequest(f"Its request has null for {field.name}.")
        return None

    return read_sized


def _text(cursor: _Cursor, size: int) -> str:
    if size > _MAX_STRING_BYTES:
        raise InvalidRequest(f"Its request has a string of more than {_MAX_STRING_BYTES:,} bytes.")
    try:
        return str(cursor.take(size), "utf-8")
    except UnicodeDecodeError:
        raise InvalidRequest("Its request has a string that is not UTF-8.") from None


def _duration(milliseconds: int) -> timedelta:
    return timedelta(milliseconds=max(-_LONGEST_MS, min(milliseconds, _LONGEST_MS)))
