"""Cuts a stream into lines as they arrive, in bounded memory, and leaves their bytes alone."""

import codecs
import os
import select
from collections.abc import Iterator
from typing import NamedTuple

from mq.protocol.errors import Error, MessageTooLarge
from mq.protocol.units import format_bytes

_READ_BYTES = 256 << 10
_WAKE_SECONDS = 0.1
_QUIET_SECONDS = 0.05
_ENDING_BYTES = len(codecs.BOM_UTF8 + b"\r")


class LineBatch(NamedTuple):
    """Consecutive lines, without their ends. There are none when the stream has gone quiet."""

    first_number: int
    lines: list[bytes]


def read_lines(descriptor: int, max_record_bytes: int, max_line_bytes: int) -> Iterator[LineBatch]:
    """A line ends with LF, CRLF or the stream. A UTF-8 byte order mark is no part of the first.

    A line that is still unfinished past `max_line_bytes` is refused without being read on.
    """
    number = 1
    unfinished = bytearray()
    while True:
        if not select.select([descriptor], [], [], _QUIET_SECONDS)[0]:
            yield LineBatch(number, [])
            # Not for ever: a Ctrl-C that another thread takes is acted on only when this one wakes.
            while not select.select([descriptor], [], [], _WAKE_SECONDS)[0]:
                pass
        if not (chunk := os.read(descriptor, _READ_BYTES)):
            break
        finished, newline, rest = chunk.rpartition(b"\n")
        if newline:
            text = b"".join([unfinished, finished, newline]).replace(b"\r\n", b"\n")
            lines = (_opening(text) if number == 1 else text).split(b"\n")[:-1]
            yield LineBatch(number, lines)
            number += len(lines)
            unfinished.clear()
        unfinished += rest
        if len(unfinished) > max_line_bytes + _ENDING_BYTES:
            raise too_long(number, max_record_bytes)
    if unfinished:
        last = bytes(unfinished)
        yield LineBatch(number, [_opening(last) if number == 1 else last])


def too_long(number: int, max_record_bytes: int) -> Error:
    return MessageTooLarge(
        f"Line {number:,} is over the topic's limit of {format_bytes(max_record_bytes)} a record. "
        "Shorten it, or raise max.message.bytes."
    )


def _opening(text: bytes) -> bytes:
    """Refuse the files that cutting at LF would quietly turn into wrong records."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Error("The input is UTF-16. Pipe it through `iconv -f UTF-16 -t UTF-8`.")
    if b"\r" in text and b"\n" not in text:
        raise Error("The input's lines end with CR alone. Pipe it through `tr '\\r' '\\n'`.")
    return text.removeprefix(codecs.BOM_UTF8)
