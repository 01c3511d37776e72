import tracemalloc

import lz4.frame
import pytest

from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.records import (
    HEADER_BYTES,
    Record,
    check_produced,
    encode_headers,
    first_at_or_after,
    stamp,
)
from tests.records.batches import build_batch
from tests.records.oracle import altered, exact, kafka_encode

ONE = build_batch([b"v"])
BODY = bytes(ONE[HEADER_BYTES:])
FRAME = lz4.frame.compress(BODY)
PLENTY = 1 << 30


def with_record(body_hex, **fields):
    body = bytes.fromhex(body_hex)
    return altered(ONE, bytes([2 * len(body)]) + body, **fields)


FLAWS = {
    "cut short": (ONE[:-1], "ends after"),
    "two batches": (ONE + ONE, "came in an entry"),
    "wrong CRC": (ONE[:-2] + b"w\0", "CRC"),
    "unknown codec": (altered(ONE, attributes=5), "codec 5"),
    "log append time": (altered(ONE, attributes=8), "attributes"),
    "transactional": (altered(ONE, attributes=16), "attributes"),
    "control": (altered(ONE, attributes=32), "attributes"),
    "no records": (altered(ONE, b"", count=0), "0 records"),
    "more offsets than records": (altered(ONE, last_offset_delta=1), "2 offsets"),
    "a missing record": (altered(ONE, count=2, last_offset_delta=1), "record 1"),
    "a repeated offset": (altered(ONE, BODY * 2, count=2, last_offset_delta=1), "record 1"),
    "an uncounted record": (altered(ONE, BODY * 2), "after its last record"),
    "producer without sequence": (altered(ONE, producer_id=1, producer_epoch=0), "producer"),
    "timestamp overflow": (with_record("00 02 00 01 01 00", base_timestamp=2**63 - 1), "record 0"),
    "unused byte set": (with_record("80 00 00 01 01 00"), "record 0"),
    "key of size -2": (with_record("00 00 00 03 01 00"), "record 0"),
    "value past the record": (with_record("00 00 00 01 7e 00"), "record 0"),
    "varint too wide": (with_record("00 00 8080808010 01 01 00"), "record 0"),
    "negative header count": (with_record("00 00 00 01 01 01"), "record 0"),
    "null header name": (with_record("00 00 00 01 01 02 01 01"), "record 0"),
    "header name not UTF-8": (with_record("00 00 00 01 01 02 02ff 01"), "record 0"),
    "slack in a record": (with_record("00 00 00 01 01 00 00"), "record 0"),
    "not LZ4": (altered(ONE, attributes=3), "LZ4"),
    "empty LZ4": (altered(ONE, b"", attributes=3), "LZ4"),
    "cut LZ4": (altered(ONE, FRAME[:-1], attributes=3), "LZ4"),
    "bytes after LZ4": (altered(ONE, FRAME + b"x", attributes=3), "LZ4"),
}


def test_the_batches_that_the_flaws_are_made_from_are_sound():
    for batch in (ONE, with_record("00 00 00 01 01 02 0261 01"), altered(ONE, FRAME, attributes=3)):
        assert check_produced(batch, PLENTY)[0].count == 1


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_batch_is_refused_with_its_reason(flaw):
    batch, reason = FLAWS[flaw]
    with pytest.raises(CorruptRecord, match=reason):
        check_produced(exact(batch), PLENTY)


@pytest.mark.parametrize("claimed", [-1, 20, 99])
def test_a_wrong_latest_timestamp_is_corrected_and_nothing_else_changes(claimed):
    sound = build_batch([b"a", b"b", b"c"], timestamp=[20, 40, 30])
    batch = altered(sound, max_timestamp=claimed)
    assert check_produced(batch, PLENTY)[0].max_timestamp == 40
    assert batch == sound


def test_a_batch_without_a_producer_may_have_any_epoch_and_sequence():
    assert check_produced(altered(ONE, producer_epoch=0, base_sequence=0), PLENTY)[0].count == 1


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_the_limit_on_a_record_holds_to_the_byte(compression):
    records = [Record(key=bytes(10), value=bytes(900), headers={"name": b"value"})]
    record_bytes = 910 + len(encode_headers(records[0].headers))
    batch = kafka_encode(records, compression)
    assert check_produced(batch, record_bytes)[1] == len(kafka_encode(records))
    with pytest.raises(MessageTooLarge, match=r"max\.message\.bytes"):
        check_produced(batch, record_bytes - 1)


def test_the_limit_on_expansion_holds_to_the_byte():
    value_bytes = MAX_BATCH_BYTES - HEADER_BYTES - 13
    assert (
        check_produced(kafka_encode([Record(value=bytes(value_bytes))], "lz4"), PLENTY)[1]
        == MAX_BATCH_BYTES
    )
    with pytest.raises(MessageTooLarge, match="expands"):
        check_produced(kafka_encode([Record(value=bytes(value_bytes + 1))], "lz4"), PLENTY)


def test_an_lz4_bomb_is_refused_without_being_expanded():
    with lz4.frame.LZ4FrameCompressor(block_linked=False, auto_flush=True) as compressor:
        frame = compressor.begin() + compressor.compress(bytes(1 << 20)) * 1024 + compressor.flush()
    bomb = altered(ONE, frame, attributes=3)
    tracemalloc.start()
    try:
        with pytest.raises(MessageTooLarge, match="expands"):
            check_produced(bomb, PLENTY)
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_BATCH_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_time_finds_the_first_record_that_is_not_older(compression):
    batch = build_batch([bytes(99)] * 4, timestamp=[20, 10, 40, 30], compression=compression)
    stamp(batch, 100, 0)
    assert [first_at_or_after(batch, at) for at in (10, 20, 21, 40, 41)] == [
        100,
        100,
        102,
        102,
        None,
    ]
