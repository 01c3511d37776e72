"""A stored JSON object whose first member is the CRC of all that follows it."""

import re
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T", bound=Struct)

_OPENING = re.compile(rb'\{"crc":"([0-9a-f]{8})",')


def encode(value: Struct) -> bytes:
    rest = msgspec.json.encode(value)[1:]
    return b'{"crc":"%08x",%b' % (zlib.crc32(rest), rest)


def decode(data: bytes, type: type[T], *, needs_crc: bool) -> T:
    """Raises `ValueError` if it is damaged. What format 1 stored has no CRC."""
    if opening := _OPENING.match(data):
        if int(opening[1], 16) != zlib.crc32(data[opening.end() :].removesuffix(b"\n")):
            raise ValueError("it fails its checksum")
    elif needs_crc:
        raise ValueError("it has no checksum")
    return msgspec.json.decode(data, type=type)
