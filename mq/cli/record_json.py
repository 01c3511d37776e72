"""A record as a line of JSON: what `consume --json` writes and `produce --json` reads."""

from typing import Annotated, Generic, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from mq import Record


class Binary(Struct, frozen=True, forbid_unknown_fields=True):
    """Bytes that are not UTF-8."""

    base64: bytes


Field = str | Binary | None
F = TypeVar("F")


class _Line(Struct, Generic[F], kw_only=True, forbid_unknown_fields=True, gc=False):
    topic: str | None = None
    partition: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    offset: int | None = None
    timestamp: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] | None = None
    key: F = cast(F, None)
    value: F
    headers: list[tuple[str, F]] | dict[str, F] | None = None

    def header_pairs(self: "_Line[Raw]") -> list[tuple[str, bytes | str | None]]:
        pairs = self.headers.items() if isinstance(self.headers, dict) else self.headers or ()
        return [(name, payload_of(field)) for name, field in pairs]


RecordJson = _Line[Field]

decode = msgspec.json.Decoder(_Line[Raw]).decode
_decode_field = msgspec.json.Decoder(Field).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


def encode(record: Record) -> bytes:
    return _encode(as_json_record(record))


def as_json_record(record: Record) -> RecordJson:
    return _Line(
        topic=record.topic,
        partition=record.partition,
        offset=record.offset,
        timestamp=record.timestamp,
        key=_field_of(record.key),
        value=_field_of(record.value),
        headers=[(name, _field_of(value)) for name, value in record.headers],
    )


def longest_line(record_bytes: int) -> int:
    """A byte takes six at most, as in `\\u0001`; the names and numbers take the rest."""
    return 6 * record_bytes + 1024


def payload_of(field: Raw | None) -> bytes | str | None:
    """Any JSON that is no `Field` stands for itself, byte for byte."""
    if field is None:
        return None
    text = bytes(field)
    is_binary = text.startswith(b"{") and list(_decode_members(text)) == ["base64"]
    if not (is_binary or text.startswith((b'"', b"null"))):
        return text
    decoded = _decode_field(text)
    return decoded.base64 if isinstance(decoded, Binary) else decoded


def _field_of(payload: bytes | None) -> Field:
    if payload is None:
        return None
    try:
        return payload.decode()
    except UnicodeDecodeError:
        return Binary(payload)
