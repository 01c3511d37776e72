from typing_extensions import Buffer

from mq.records.batch import BatchHeader

def check_produced(
    batch: Buffer, max_record_bytes: int, expansion_budget: int
) -> tuple[BatchHeader, int]:
    """Checks exactly one batch from a client. Returns its header and its size once expanded.

    Raises `MessageTooLarge` if a record's key, value and encoded headers are together above
    `max_record_bytes`, or if the batch, compressed or not, expands past `expansion_budget` or
    `MAX_BATCH_BYTES`. Any other flaw is `CorruptRecord`. Refusing a compressed batch can take as
    much work as the whole budget.
    """

def first_at_or_after(batch: Buffer, timestamp: int) -> int | None:
    """The offset of the first record that is not older than `timestamp`. Checks the CRC."""
