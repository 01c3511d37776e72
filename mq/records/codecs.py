"""Kafka's four codecs, in the forms that its clients write and that all of them can read.

The size that compressed data claims is never trusted, and no buffer is filled beyond what the data
really holds. The SDK writes LZ4 only, so cramjam is imported by the first batch that needs it.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import lz4.frame

from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.records.batch import HEADER_BYTES

_MAX_EXPANDED_BYTES = MAX_BATCH_BYTES - HEADER_BYTES

_GZIP_WINDOW = 16 + zlib.MAX_WBITS

_LZ4_MAX_RATIO = 255
"""A match grows by at most this much for each byte that encodes it."""

_LZ4_AT_FLAGS = 4
_LZ4_INDEPENDENT_BLOCKS = 0x20

_SNAPPY_MAX_RATIO = 22
"""Three bytes encode a match of up to 64."""

_XERIAL_MAGIC = b"\x82SNAPPY\0"
_XERIAL_HEADER = _XERIAL_MAGIC + struct.pack(">ii", 1, 1)
"""Java's snappy library begins with this. Blocks follow, each after its size in four bytes."""

_XERIAL_BLOCK_BYTES = 32 << 10
_XERIAL_MAX_BLOCKS = 1 << 15
"""Each costs a library call. Twice the number that the smallest blocks, of 1 KiB, come to."""


class Codec(NamedTuple):
    name: str
    compress: Callable[[memoryview], bytes]
    expand: Callable[[memoryview], bytes]
    """Raises `CorruptRecord` or `MessageTooLarge`."""


def _compress_gzip(records: memoryview) -> bytes:
    return zlib.compress(records, wbits=_GZIP_WINDOW)


def _expand_gzip(data: memoryview) -> bytes:
    """One member only, since librdkafka reads no further."""
    stream = zlib.decompressobj(_GZIP_WINDOW)
    try:
        records = stream.decompress(data, _MAX_EXPANDED_BYTES + 1)
    except zlib.error as error:
        raise _damaged("gzip", error) from None
    if len(records) > _MAX_EXPANDED_BYTES:
        raise _too_large()
    if not stream.eof or stream.unused_data:
        raise _damaged("gzip", "it does not end with the batch")
    return records


def _compress_snappy(records: memoryview) -> bytes:
    from cramjam import snappy

    parts = [_XERIAL_HEADER]
    for start in range(0, len(records), _XERIAL_BLOCK_BYTES):
        block = bytes(snappy.compress_raw(records[start : start + _XERIAL_BLOCK_BYTES]))
        parts += len(block).to_bytes(4), block
    return b"".join(parts)


def _expand_snappy(data: memoryview) -> bytes:
    """librdkafka sends one bare block, and other clients Java's framing."""
    from cramjam import DecompressionError, snappy

    is_framed = data[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC
    parts: list[bytes] = []
    room = _MAX_EXPANDED_BYTES
    try:
        for block in _xerial_blocks(data[len(_XERIAL_HEADER) :]) if is_framed else [data]:
            size = snappy.decompress_raw_len(block)
            if size > len(block) * _SNAPPY_MAX_RATIO:
                raise _damaged("snappy", f"a block of {len(block)} bytes claims to hold {size}")
            if (room := room - size) < 0:
                raise _too_large()
            parts.append(bytes(snappy.decompress_raw(block)))
    except DecompressionError as error:
        raise _damaged("snappy", error) from None
    return b"".join(parts)


def _xerial_blocks(rest: memoryview) -> Iterator[memoryview]:
    for _ in range(_XERIAL_MAX_BLOCKS):
        end = 4 + int.from_bytes(rest[:4])
        if end > len(rest):
            raise _damaged("snappy", "it does not end with the batch")
        yield rest[4:end]
        if not (rest := rest[end:]):
            return
    raise _damaged("snappy", f"it has more than {_XERIAL_MAX_BLOCKS} blocks")


def _compress_lz4(records: memoryview) -> bytes:
    frame: bytes = lz4.frame.compress(records, block_linked=False, store_size=False)
    return frame


def _expand_lz4(data: memoryview) -> bytes:
    """One frame of independent blocks, since Kafka's Java client reads nothing else."""
    records: bytes
    try:
        records, used_bytes, is_complete = lz4.frame.decompress_chunk(
            lz4.frame.create_decompression_context(),
            data,
            max_length=min(_MAX_EXPANDED_BYTES, len(data) * _LZ4_MAX_RATIO) + 1,
        )
    except RuntimeError as error:
        raise _damaged("LZ4", error) from None
    if len(records) > _MAX_EXPANDED_BYTES:
        raise _too_large()
    if not is_complete or used_bytes != len(data):
        raise _damaged("LZ4", "it does not end with the batch")
    if not data[_LZ4_AT_FLAGS] & _LZ4_INDEPENDENT_BLOCKS:
        raise CorruptRecord("a batch has linked LZ4 blocks; compress with independent ones")
    return records


def _compress_zstd(records: memoryview) -> bytes:
    from cramjam import zstd

    return bytes(zstd.compress(records, level=3))


def _expand_zstd(data: memoryview) -> bytes:
    from cramjam import DecompressionError, OutputLimitExceededError, zstd

    try:
        return bytes(zstd.decompress(data, max_output_size=_MAX_EXPANDED_BYTES))
    except OutputLimitExceededError:
        raise _too_large() from None
    except DecompressionError as error:
        raise _damaged("zstd", error) from None


def _damaged(name: str, cause: object) -> CorruptRecord:
    return CorruptRecord(f"a batch has damaged {name} data ({cause})")


def _too_large() -> MessageTooLarge:
    return MessageTooLarge(
        f"a batch expands past the limit of {MAX_BATCH_BYTES} bytes; send smaller batches"
    )


CODECS = {
    1: Codec("gzip", _compress_gzip, _expand_gzip),
    2: Codec("snappy", _compress_snappy, _expand_snappy),
    3: Codec("lz4", _compress_lz4, _expand_lz4),
    4: Codec("zstd", _compress_zstd, _expand_zstd),
}
"""By their number in a batch's attributes."""
