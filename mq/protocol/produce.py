"""The bodies of a produce request and its reply.

    request  flags u8, unused u8, count u16,
             count x (topic id u64, partition u32, size u32, placed for u32), then the batches
    reply    count x (base offset i64, size u32, then that many bytes of a `Failure` as JSON)

The coordinator writes its internal topics and markers with a request that begins with its epoch, a
u64. The reply is the same.

The flags are, from the lowest bit up:

    wait for ISR   acknowledge only what the whole ISR has
    resumes        no earlier batch of these producers is to come, so a forgotten one may go on
    tell starts    the reply begins with count x (the log's start offset i64, or -1 for a batch
                   that reached no leader)

"Placed for" is the number of partitions over which the sender spread its keys. A leader that knows
another number takes no new batch. With 0, as for Kafka's clients, nothing is compared.

A partition may appear several times; its batches are appended in order.

Only the coordinator may send a marker (`mq.records.build_marker`). It carries a producer epoch
above that of the transaction that it ends, or else the same epoch and, as its sequence, the
transaction's round. If the partition is past that already, nothing is written, and the reply
comes once the producer's last batch there is committed.
"""

import struct
from collections.abc import Sequence

from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Buffer, decode_error, take, unpack

_OPENING = struct.Struct("<BxH")
_ENTRY = struct.Struct("<QIII")
_EPOCH = struct.Struct("<Q")
_RESULT = struct.Struct("<qI")

ProduceResult = int | Error
"""The offset of a batch's first record, or why it has none."""


def encode_table(
    wait_for_isr: bool,
    sizes: Sequence[tuple[PartitionId, int]],
    *,
    placed_for: Sequence[int] = (),
    resumes: bool = False,
    tell_starts: bool = False,
) -> bytes:
    """The part of a request that goes before the batches, which are sent as they are."""
    rows = zip(sizes, placed_for or [0] * len(sizes), strict=True)
    entries = [_ENTRY.pack(*partition, size, count) for (partition, size), count in rows]
    flags = wait_for_isr | resumes << 1 | tell_starts << 2
    return _OPENING.pack(flags, len(entries)) + b"".join(entries)


def encode_coordinator_request(epoch: int, batches: Sequence[tuple[PartitionId, Buffer]]) -> bytes:
    table = encode_table(True, [(partition, len(batch)) for partition, batch in batches])
    return b"".join([_EPOCH.pack(epoch), table, *(batch for _, batch in batches)])


def decode_reply(body: Buffer) -> list[ProduceResult]:
    view = memoryview(body)
    results: list[ProduceResult] = []
    position = 0
    while position < len(view):
        offset, size = unpack(_RESULT, view, position)
        position += _RESULT.size
        results.append(decode_error(take(view, position, size)) if size else offset)
        position += size
    return results
