"""The table of keys, thinned batches and markers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch

from mq.protocol.errors import CorruptRecord, MissingKey
from mq.records import (
    OffsetMap,
    Record,
    RecordCursor,
    build_marker,
    check_produced,
    drop_all_records,
    drop_obsolete_records,
    read_header,
    stamp,
)
from tests.records.batches import build_batch
from tests.records.oracle import FIELDS, HEADERS, exact, kafka_decode, kafka_encode, seeded

SECRET = bytes(range(16))
KEYS = st.sampled_from([None, b"", b"a", b"b", b"a long key, of several words"])
ROWS = st.lists(st.tuples(st.integers(0, 2**62), KEYS, FIELDS, HEADERS), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("length", "digest"),
    [(0, "a3817f04ba25a8e66df67214c7550293"), (1, "da87c1d86b99af44347659119b22fc45")],
)
def test_keys_are_hashed_as_the_siphash_test_vectors_say(length, digest):
    assert OffsetMap(0, 1, SECRET).digest(bytes(range(length))).hex() == digest


def test_a_digest_depends_on_the_secret_and_on_every_byte_of_the_key():
    keys = [bytes(n) for n in range(20)] + [bytes(n) + b"\1" + bytes(19 - n) for n in range(20)]
    tables = [OffsetMap(0, 1, secret) for secret in (SECRET, bytes(16))]
    assert len({table.digest(exact(key)) for table in tables for key in keys}) == 80


@seeded
@given(ROWS, st.sampled_from([None, "lz4"]), st.integers(0, 8))
def test_a_thinned_batch_holds_the_latest_records_as_they_were(rows, compression, horizon):
    records = [Record("t", 0, offset, *row) for offset, row in enumerate(rows)]
    batch = exact(kafka_encode(records, compression))
    latest = OffsetMap(0, 4, SECRET)
    assert latest.note(batch)
    last = {record.key: record.offset for record in records}
    kept = [
        r
        for r in records
        if r.key is None
        or (last[r.key] == r.offset and (r.value is not None or r.offset >= horizon))
    ]
    thinned = drop_obsolete_records(batch, latest, horizon)
    assert kafka_decode(thinned) == list(RecordCursor(thinned, "t", 0, 0)) == kept
    assert read_header(thinned).next_offset == len(records)
    assert read_header(thinned).max_timestamp == max((r.timestamp for r in kept), default=-1)
    assert (thinned is batch) == (kept == records)


def test_a_full_table_stops_at_the_first_key_that_has_no_room():
    batch = build_batch([b"v"] * 6, keys=[b"a", b"b", b"a", b"c", b"b", b"c"])
    latest = OffsetMap(0, 2, SECRET)
    assert not latest.note(batch)
    assert latest.next_offset == 3
    assert [r.offset for r in kafka_decode(drop_obsolete_records(batch, latest, 0))] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_compressed_batch_stays_compressed():
    batch = build_batch([b"v" * 500] * 3, keys=[b"a", b"b", b"a"], compression="lz4")
    latest = OffsetMap(0, 2, SECRET)
    latest.note(batch)
    header = read_header(drop_obsolete_records(batch, latest, 0))
    assert (header.compressed, header.count) == (True, 2)


def test_a_hollow_batch_keeps_its_place_and_its_producer():
    batch = build_batch([b"a", b"b"], producer_id=5, producer_epoch=2, base_sequence=9)
    stamp(batch, 40, 3)
    header = read_header(drop_all_records(batch))
    assert (header.base_offset, header.next_offset, header.leader_epoch) == (40, 42, 3)
    assert (header.producer_id, header.producer_epoch, header.base_sequence) == (5, 2, 9)
    cursor = RecordCursor(drop_all_records(batch), "t", 0, 40)
    assert (list(cursor), cursor.position) == ([], 42)


@pytest.mark.parametrize("commit", [True, False])
def test_a_marker_is_a_kafka_control_batch_that_no_consumer_sees_and_no_producer_sends(commit):
    marker = build_marker(5, 3, commit=commit, coordinator_epoch=7, timestamp=1000)
    theirs = DefaultRecordBatch(bytes(marker))
    assert theirs.validate_crc()
    assert theirs.is_control_batch
    assert theirs.is_transactional
    assert [(record.commit, record.value) for record in theirs] == [(commit, b"\0\0\0\0\0\7")]
    assert read_header(marker).aborts != commit
    cursor = RecordCursor(marker, "t", 0, 0)
    assert (list(cursor), cursor.position) == ([], 1)
    with pytest.raises(CorruptRecord, match="attributes"):
        check_produced(marker, 1000)


def test_only_a_producer_with_an_id_can_be_transactional():
    numbers = {"producer_id": 1, "producer_epoch": 0, "base_sequence": 0}
    header, _ = check_produced(build_batch([b"a"], transactional=True, **numbers), 1000)
    assert header.transactional
    with pytest.raises(CorruptRecord, match="transactional flag"):
        check_produced(build_batch([b"a"], transactional=True), 1000)


def test_an_empty_key_is_a_key_and_none_is_not():
    check_produced(build_batch([b"a"], keys=[b""]), 1000, needs_keys=True)
    with pytest.raises(MissingKey, match="give every record a key"):
        check_produced(build_batch([b"a", b"b"], keys=[b"k", None]), 1000, needs_keys=True)
