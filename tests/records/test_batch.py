import pytest

from mq.protocol.errors import CorruptRecord
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.records import HEADER_BYTES, headers, read_header, scan, skip_to, stamp
from tests.records.batches import build_batch
from tests.records.oracle import altered, exact, kafka_decode

PAIR = build_batch([b"a", b"b"])
SIZE = len(PAIR)


def log_of(*base_offsets):
    return bytearray().join(altered(PAIR, base_offset=offset) for offset in base_offsets)


def outcome(found):
    return found.length, found.next_offset, found.damaged


def test_a_header_is_read_from_its_own_bytes_alone():
    batch = build_batch(
        [b"a"] * 3, timestamp=[5, 9, 2], producer_id=7, producer_epoch=1, base_sequence=4
    )
    stamp(batch, 100, 6)
    header = read_header(exact(b"xx" + batch[:HEADER_BYTES]), 2)
    assert (header.base_offset, header.last_offset_delta, header.next_offset) == (100, 2, 103)
    assert (header.size, header.count, header.leader_epoch) == (len(batch), 3, 6)
    assert (header.base_timestamp, header.max_timestamp) == (5, 9)
    assert (header.producer_id, header.producer_epoch, header.base_sequence) == (7, 1, 4)
    assert [record.offset for record in kafka_decode(batch)] == [100, 101, 102]


@pytest.mark.parametrize(
    ("bits", "flag"), [(3, "compressed"), (16, "transactional"), (32, "control")]
)
def test_each_flag_follows_its_bits(bits, flag):
    header = read_header(altered(PAIR, attributes=bits))
    assert [f for f in ("compressed", "transactional", "control") if getattr(header, f)] == [flag]


@pytest.mark.parametrize(
    "fields",
    [
        {"magic": 1},
        {"length": 48},
        {"length": -1},
        {"length": MAX_BATCH_BYTES - 11},
        {"count": -1},
        {"last_offset_delta": -1},
        {"base_offset": -1},
        {"base_offset": 2**63 - 1},
    ],
    ids=str,
)
def test_an_implausible_header_is_damage(fields):
    batch = altered(PAIR, **fields)
    for read in (read_header, headers, lambda data: skip_to(data, 0)):
        with pytest.raises(CorruptRecord, match="damaged header"):
            read(batch)
    assert outcome(scan(batch)) == (0, None, True)


def test_nothing_is_read_or_written_outside_a_writable_batch():
    for position in (SIZE - 60, SIZE + 1):
        with pytest.raises(CorruptRecord, match="inside its header"):
            read_header(PAIR, position)
    with pytest.raises(CorruptRecord):
        stamp(bytearray(10), 0, 0)
    with pytest.raises(BufferError):
        stamp(bytes(PAIR), 0, 0)


def test_a_batch_cut_anywhere_is_left_out_and_is_not_damage():
    for end in range(SIZE, 2 * SIZE):
        data = exact(log_of(0, 2)[:end])
        assert outcome(scan(data)) == (SIZE, 2, False)
        assert [header.base_offset for header in headers(data)] == [0]


@pytest.mark.parametrize(
    ("below", "batches", "next_offset"),
    [(1, 0, None), (2, 1, 2), (3, 1, 2), (9, 2, 4), (12, 3, 12)],
)
def test_scan_stops_below_an_offset_whatever_lies_beyond(below, batches, next_offset):
    data = log_of(0, 2, 10) + bytes(100)
    assert outcome(scan(data, below)) == (batches * SIZE, next_offset, False)


def test_scan_finds_any_flipped_bit_under_the_crc():
    for bit in range(17 * 8, SIZE * 8):
        data = log_of(0, 2, 4)
        data[SIZE + bit // 8] ^= 1 << bit % 8
        assert outcome(scan(data, below=6)) == (SIZE, 2, True)


def test_scan_takes_a_falling_offset_for_damage():
    assert outcome(scan(log_of(0, 1))) == (SIZE, 2, True)


@pytest.mark.parametrize(("offset", "batches"), [(0, 0), (1, 0), (2, 1), (5, 2), (11, 2), (12, 3)])
def test_skip_to_finds_the_batch_with_an_offset_or_the_next(offset, batches):
    assert skip_to(log_of(0, 2, 10), offset) == batches * SIZE


def test_skip_to_says_where_to_read_on_when_the_buffer_runs_out():
    assert skip_to(log_of(0, 2)[: SIZE + 10], 99) == SIZE
    assert skip_to(log_of(0, 2)[: SIZE + HEADER_BYTES], 99) == 2 * SIZE
