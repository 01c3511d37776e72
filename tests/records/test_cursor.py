import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mq.protocol.errors import CorruptRecord
from mq.records import Record, RecordCursor, check_produced
from tests.records.oracle import RECORDS, altered, exact, kafka_encode, seeded


def batch_of(base_offset, deltas, **fields):
    records = [Record(offset=delta, value=b"v") for delta in deltas]
    return altered(kafka_encode(records), base_offset=base_offset, **fields)


# Offsets 10, 11, 14 and 20, 21, with gaps as compaction leaves them.
FIRST = batch_of(10, [0, 1, 4], last_offset_delta=6)
SECOND = batch_of(20, [0, 1], last_offset_delta=4)


def cursor_at(start_offset, data=FIRST + SECOND):
    return RecordCursor(exact(data), "orders", 3, start_offset)


def offsets(records):
    return [record.offset for record in records]


@seeded
@given(RECORDS, st.sampled_from([None, "lz4"]))
def test_what_kafka_writes_is_accepted_and_read(records, compression):
    batch = exact(kafka_encode(records, compression))
    assert check_produced(batch, 1 << 20)[0].count == len(records)
    assert list(RecordCursor(batch, "t", 0, 0)) == records


@pytest.mark.parametrize("start", range(8, 28))
def test_reading_starts_at_any_offset_and_ends_past_the_last_batch(start):
    cursor = cursor_at(start)
    assert offsets(cursor) == [offset for offset in (10, 11, 14, 20, 21) if offset >= start]
    assert (cursor.position, cursor.exhausted) == (max(start, 25), True)


def test_the_position_is_the_next_record_past_any_gap():
    cursor = cursor_at(0)
    for offset in (10, 11, 14, 20, 21):
        assert (cursor.position, cursor.exhausted) == (offset, False)
        assert next(cursor).offset == offset
    assert (cursor.position, cursor.exhausted) == (25, True)


def test_take_crosses_batches_even_empty_ones():
    cursor = cursor_at(
        0, FIRST + altered(SECOND, b"", base_offset=17, count=0, last_offset_delta=1) + SECOND
    )
    assert [offsets(cursor.take(n)) for n in (0, 4, 4, 4)] == [[], [10, 11, 14, 20], [21], []]


def test_an_empty_reply_moves_nothing():
    cursor = cursor_at(7, b"")
    assert (list(cursor), cursor.position, cursor.exhausted) == ([], 7, True)


@pytest.mark.parametrize("stop", range(8, 26))
def test_nothing_is_handed_out_or_skipped_at_or_past_a_stop(stop):
    cursor = cursor_at(8)
    cursor.stop_at(stop)
    assert offsets(cursor) == [offset for offset in (10, 11, 14, 20, 21) if offset < stop]
    assert (cursor.position, cursor.exhausted) == (stop, True)


def test_closing_ends_a_loop_in_progress():
    cursor = cursor_at(0)
    for _ in cursor:
        cursor.close()
    assert (cursor.position, cursor.exhausted, cursor.take(9)) == (11, True, [])


@pytest.mark.parametrize(
    "damaged",
    [
        SECOND[:-2] + b"w\0",
        SECOND[:-1],
        SECOND[:30],
        altered(SECOND, b"\xff" * 9),
        altered(SECOND, attributes=3),
        altered(SECOND, base_offset=16),
    ],
    ids=["CRC", "cut", "cut header", "framing", "LZ4", "falling offset"],
)
def test_damage_comes_after_the_good_records_and_stays(damaged):
    cursor = cursor_at(0, FIRST + damaged)
    assert offsets(cursor.take(99)) == [10, 11, 14]
    for read in (next, list, lambda cursor: cursor.take(1)):
        assert (cursor.position, cursor.exhausted) == (17, False)
        with pytest.raises(CorruptRecord, match="'orders', partition 3, at offset 17"):
            read(cursor)
    cursor.stop_at(17)
    assert (list(cursor), cursor.exhausted) == ([], True)


def packed(base_offset, deltas, size=1):
    records = [Record(offset=delta, value=bytes(size + 100)) for delta in deltas]
    batch = kafka_encode(records, "lz4")
    return altered(batch, base_offset=base_offset, last_offset_delta=deltas[-1])


@pytest.mark.parametrize("start", range(8, 25))
def test_the_position_is_exact_in_compressed_batches_too(start):
    cursor = cursor_at(start, packed(10, [1, 2, 4]) + packed(20, [0, 1, 2]))
    for offset in (offset for offset in (11, 12, 14, 20, 21, 22) if offset >= start):
        assert (cursor.position, cursor.exhausted) == (offset, False)
        assert next(cursor.copy()).offset == next(cursor).offset == offset
    assert (cursor.position, cursor.exhausted) == (max(start, 23), True)


@pytest.mark.parametrize("deltas", [[0, 1], [1, 3]], ids=["whole", "compacted"])
def test_only_a_cursor_that_is_being_read_keeps_a_batch_expanded(deltas):
    cursors = [cursor_at(0, packed(0, deltas, 400_000)) for _ in range(20)]
    tracemalloc.start()
    try:
        assert {cursor.position for cursor in cursors} == {deltas[0]}
        assert sum(len(list(cursor)) for cursor in cursors) == 40
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_take_and_skip_end_with_the_record_that_reaches_the_bytes_allowed():
    cursor = cursor_at(0, packed(0, range(10), 10_000))
    assert cursor.copy().skip(10, 25_000) == 3
    assert [offsets(cursor.take(10, size)) for size in (25_000, 1, 0)] == [[0, 1, 2], [3], []]
    cursor.gate = 6
    assert (cursor.skip(10), cursor.last_offset) == (2, 5)
    assert 60_000 < cursor.handed_bytes < 63_000
