"""Divides a batch that is certainly unwritten among the partitions of a topic that has grown."""

from collections import defaultdict
from typing import Literal, NamedTuple

from mq.client.producer.partition_queue import ProducerBatch
from mq.records import (
    HEADER_BYTES,
    RECORD_FRAMING_BYTES,
    BatchBuilder,
    Record,
    RecordCursor,
    encode_headers,
    partition_for,
    set_producer,
)


class Share(NamedTuple):
    """The records that go to one partition, in their order."""

    number: int
    indexes: list[int]
    """Where they were in the batch."""

    data: memoryview
    plain_bytes: int


def split(
    batch: ProducerBatch, partition_count: int, compression: Literal["lz4"] | None
) -> list[Share]:
    """Nothing if every record stays. One does if it has no key, or was sent to its partition."""
    here, pinned = batch.queue.partition.number, set(batch.pinned)
    set_producer(batch.data, -1, -1, -1)  # A cursor checks the CRC, which this writes.
    by_number: dict[int, list[Record]] = defaultdict(list)
    for record in RecordCursor(batch.data, "", here, 0):
        key = None if record.offset in pinned else record.key
        by_number[here if key is None else partition_for(key, partition_count)].append(record)
    if by_number.keys() == {here}:
        return []
    return [_share(number, records, compression) for number, records in by_number.items()]


def _share(number: int, records: list[Record], compression: Literal["lz4"] | None) -> Share:
    builder = BatchBuilder(HEADER_BYTES + sum(map(_room_for, records)))
    for record in records:
        has_fitted = builder.append(record.value, record.key, record.headers, record.timestamp)
        assert has_fitted
    plain_bytes = builder.size
    # A copy of just its size, so that the shares take about the memory that the batch did.
    data = memoryview(bytearray(builder.finish(compression)))
    return Share(number, [record.offset for record in records], data, plain_bytes)


def _room_for(record: Record) -> int:
    fields = record.key or b"", record.value or b"", encode_headers(record.headers)
    return RECORD_FRAMING_BYTES + sum(map(len, fields))
