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
