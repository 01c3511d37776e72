from mq.records.offset_map import OffsetMap

def drop_obsolete_records(
    batch: memoryview | bytearray, latest: OffsetMap, horizon: int
) -> memoryview | bytearray:
    """A committed batch without its superseded records, or tombstones and markers below `horizon`.

    Records without a key stay. The result is the same object if nothing changes; it may have no
    records, and is no longer transactional unless it is a marker. The caller checks the CRC.
    A malformed record is `CorruptRecord`. The work on records runs without the GIL.
    """

def drop_all_records(batch: memoryview | bytearray) -> bytearray:
    """The batch without any records. It still stands for its offsets, epoch and sequence."""
