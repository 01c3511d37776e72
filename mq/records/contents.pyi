from typing_extensions import Buffer

from mq.records.batch import BatchHeader

def check_produced(
    batch: Buffer, max_record_bytes: int, needs_keys: bool = False
) -> tuple[BatchHeader, int]:
    """Checks exactly one batch from a client. Returns its header and its size once expanded.

    Raises `MessageTooLarge` if a record's key, value and encoded headers are together above
    `max_record_bytes`, or if the batch expands past `MAX_BATCH_BYTES`. A compressed batch may be
    expanded that far before it is refused. With `needs_keys`, a record without one is
    `MissingKey`. A header whose latest timestamp is not that of the records is corrected in
    place. Any other flaw is `CorruptRecord`.
    """

def first_at_or_after(batch: Buffer, timestamp: int, from_offset: int = 0) -> int | None:
    """The offset of the first record that is not older than `timestamp`. Checks the CRC."""
