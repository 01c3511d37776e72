"""A record as a line of JSON: what `consume --json` writes and `produce --json` reads."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from mq import Record


class Binary(Struct, frozen=True, forbid_unknown_fields=True):
    """Bytes that are not UTF-8."""

    base64: bytes


Field = str | Binary | None


class RecordJson(Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    topic: str | None = None
    partition: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    offset: int | None = None
    timestamp: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] | None = None
    key: Field = None
    value: Field
    headers: list[tuple[str, Field]] | dict[str, Field] | None = None

    def header_pairs(self) -> list[tuple[str, bytes | str | None]]:
        pairs = self.headers.items() if isinstance(self.headers, dict) else self.headers or ()
        return [(name, payload_of(field)) for name, field in pairs]


decode = msgspec.json.Decoder(RecordJson).decode
_encode = msgspec.json.Encoder().encode


def encode(record: Record) -> bytes:
    return _encode(as_json_record(record))


def as_json_record(record: Record) -> RecordJson:
    return RecordJson(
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


def payload_of(field: Field) -> bytes | str | None:
    return field.base64 if isinstance(field, Binary) else field


def _field_of(payload: bytes | None) -> Field:
    if payload is None:
        return None
    try:
        return payload.decode()
    except UnicodeDecodeError:
        return Binary(payload)
