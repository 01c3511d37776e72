"""kafka-python as the judge of the format, and the means to make batches that mq never would."""

import ctypes
import struct

from fastcrc.crc32 import iscsi
from hypothesis import settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from mq.records import HEADER_BYTES, Record

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

FIELDS = st.none() | st.binary(max_size=20) | st.integers(60, 9000).map(bytes)
HEADERS = st.lists(st.tuples(st.text(max_size=6), FIELDS), max_size=3)
RECORDS = st.lists(
    st.tuples(st.integers(0, 2**62), FIELDS, FIELDS, HEADERS), min_size=1, max_size=5
).map(lambda rows: [Record("t", 0, offset, *row) for offset, row in enumerate(rows)])

POSITIONS = {
    "base_offset": (0, ">q"),
    "length": (8, ">i"),
    "magic": (16, ">b"),
    "attributes": (21, ">h"),
    "last_offset_delta": (23, ">i"),
    "base_timestamp": (27, ">q"),
    "max_timestamp": (35, ">q"),
    "producer_id": (43, ">q"),
    "producer_epoch": (51, ">h"),
    "base_sequence": (53, ">i"),
    "count": (57, ">i"),
}


def kafka_encode(records, compression=None):
    codec = 3 if compression == "lz4" else 0
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 30)
    for record in records:
        builder.append(record.offset, record.timestamp, record.key, record.value, record.headers)
    return builder.build()


def kafka_decode(batch):
    decoder = DefaultRecordBatch(bytes(batch))
    assert decoder.validate_crc()
    return [Record("t", 0, r.offset, r.timestamp, r.key, r.value, r.headers) for r in decoder]


def altered(batch, records=None, **fields):
    """A copy with other bytes for records, or other header fields, and a CRC that matches."""
    batch = bytearray(batch)
    if records is not None:
        batch[HEADER_BYTES:] = records
        fields = {"length": len(batch) - 12, **fields}
    for name, number in fields.items():
        position, layout = POSITIONS[name]
        struct.pack_into(layout, batch, position, number)
    struct.pack_into(">I", batch, 17, iscsi(batch[21:]))
    return batch


def exact(data):
    """A copy with no slack after it, so that AddressSanitizer sees an overrun of one byte."""
    return (ctypes.c_ubyte * len(data)).from_buffer_copy(data)
