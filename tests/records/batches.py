"""Ready-made batches, for any test that needs one."""

from mq.protocol.limits import MAX_BATCH_BYTES
from mq.records import BatchBuilder, set_producer


def build_batch(
    values,
    *,
    keys=None,
    timestamp=0,
    compression=None,
    producer_id=-1,
    producer_epoch=-1,
    base_sequence=-1,
    transactional=False,
):
    """A valid batch at offset 0. `timestamp` is one for all the records, or a list of them."""
    values = list(values)
    keys = [None] * len(values) if keys is None else keys
    timestamps = [timestamp] * len(values) if isinstance(timestamp, int) else timestamp
    builder = BatchBuilder(1024)
    for value, key, at in zip(values, keys, timestamps, strict=True):
        while not builder.append(value, key, timestamp=at):
            assert builder.capacity < MAX_BATCH_BYTES, "the values do not fit one batch"
            builder.grow(min(2 * builder.capacity, MAX_BATCH_BYTES))
    batch = bytearray(builder.finish(compression))
    set_producer(batch, producer_id, producer_epoch, base_sequence, transactional)
    return batch
