"""The record batch, which is the same from producer to disk to consumer.

The format is Kafka's batch v2, drawn in `layout.pxd`. A producer fills a `BatchBuilder`; a shard
calls `check_produced` and `stamp`, and later `scan`; a consumer walks a `RecordCursor`.
Compaction fills a `OffsetMap` and calls `drop_obsolete_records`. The `.pyi` stubs document each
call.
"""

from mq.records.batch import (
    HEADER_BYTES,
    BatchHeader,
    Scan,
    headers,
    read_header,
    scan,
    skip_to,
    stamp,
)
from mq.records.builder import (
    RECORD_FRAMING_BYTES,
    BatchBuilder,
    build_marker,
    encode_headers,
    set_producer,
)
from mq.records.contents import check_produced, first_at_or_after
from mq.records.cursor import RecordCursor
from mq.records.filtering import drop_all_records, drop_obsolete_records
from mq.records.memory import scratch
from mq.records.offset_map import BYTES_PER_KEY, OffsetMap
from mq.records.partitioner import murmur2, partition_for
from mq.records.record import Record

__all__ = [
    "BYTES_PER_KEY",
    "HEADER_BYTES",
    "RECORD_FRAMING_BYTES",
    "BatchBuilder",
    "BatchHeader",
    "OffsetMap",
    "Record",
    "RecordCursor",
    "Scan",
    "build_marker",
    "check_produced",
    "drop_all_records",
    "drop_obsolete_records",
    "encode_headers",
    "first_at_or_after",
    "headers",
    "murmur2",
    "partition_for",
    "read_header",
    "scan",
    "scratch",
    "set_producer",
    "skip_to",
    "stamp",
]
