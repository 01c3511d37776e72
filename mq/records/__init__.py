"""The record batch, which is the same from producer to disk to consumer.

The format is Kafka's batch v2, drawn in `layout.pxd`. A producer fills a `BatchBuilder`; a shard
calls `check_produced` and `stamp`, and later `scan`; a consumer walks a `RecordCursor`.
Compaction fills a `LatestOffsets` and calls `thin`. The `.pyi` stubs document each call.
"""

from mq.records.batch import (
    HEADER_BYTES,
    BatchHeader,
    Scan,
    headers,
    read_header,
    scan,
    set_producer,
    skip_to,
    stamp,
)
from mq.records.builder import RECORD_FRAMING_BYTES, BatchBuilder, build_marker, encode_headers
from mq.records.contents import check_produced, first_at_or_after
from mq.records.cursor import RecordCursor
from mq.records.latest import BYTES_PER_KEY, LatestOffsets
from mq.records.memory import scratch
from mq.records.partitioner import murmur2, partition_for
from mq.records.record import Record
from mq.records.thinning import hollow, thin

__all__ = [
    "BYTES_PER_KEY",
    "HEADER_BYTES",
    "RECORD_FRAMING_BYTES",
    "BatchBuilder",
    "BatchHeader",
    "LatestOffsets",
    "Record",
    "RecordCursor",
    "Scan",
    "build_marker",
    "check_produced",
    "encode_headers",
    "first_at_or_after",
    "headers",
    "hollow",
    "murmur2",
    "partition_for",
    "read_header",
    "scan",
    "scratch",
    "set_producer",
    "skip_to",
    "stamp",
    "thin",
]
