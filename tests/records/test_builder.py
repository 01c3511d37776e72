import random
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mq.protocol.limits import MAX_BATCH_BYTES, MAX_RECORD_BYTES
from mq.records import (
    HEADER_BYTES,
    RECORD_FRAMING_BYTES,
    BatchBuilder,
    check_produced,
    encode_headers,
    read_header,
    scratch,
    set_producer,
)
from tests.records.batches import build_batch
from tests.records.oracle import RECORDS, kafka_decode, seeded


@seeded
@given(RECORDS, st.sampled_from([None, "lz4"]))
def test_kafka_reads_what_the_builder_writes(records, compression):
    builder = BatchBuilder(HEADER_BYTES)
    for record in records:
        size = (
            len(record.key or b"") + len(record.value or b"") + len(encode_headers(record.headers))
        )
        builder.grow(builder.size + size + RECORD_FRAMING_BYTES)
        assert builder.append(record.value, record.key, record.headers, record.timestamp)
    batch = builder.finish(compression)
    set_producer(batch, 7, 0, 0)
    assert kafka_decode(batch) == records
    assert check_produced(batch, 1 << 20)[1] == builder.size


def test_a_record_fits_to_the_byte_and_one_that_does_not_changes_nothing():
    builder = BatchBuilder(len(build_batch([b"a", b"bb"])))
    assert builder.append(b"a")
    assert not builder.append(b"bbb", timestamp=99)
    assert builder.append(b"bb")
    batch = builder.finish()
    set_producer(batch, -1, -1, -1)
    assert batch == build_batch([b"a", b"bb"])


def test_the_largest_record_fits_the_largest_batch():
    builder = BatchBuilder(MAX_BATCH_BYTES)
    assert builder.append(bytes(MAX_RECORD_BYTES))
    with pytest.raises(ValueError, match="a batch has"):
        builder.grow(MAX_BATCH_BYTES + 1)


def test_timestamps_too_far_apart_do_not_share_a_batch():
    builder = BatchBuilder(1000)
    assert builder.append(b"", timestamp=-(2**63))
    assert not builder.append(b"", timestamp=2**63 - 1)


def test_only_what_shrinks_is_compressed():
    noise = random.Random(0).randbytes(1000)
    assert not read_header(build_batch([noise], compression="lz4")).compressed
    assert read_header(build_batch([bytes(1000)], compression="lz4")).compressed


def test_a_finished_batch_takes_nothing_more():
    builder = BatchBuilder(1000)
    with pytest.raises(ValueError, match="at least one record"):
        builder.finish()
    builder.append(b"a")
    builder.finish()
    assert not builder.append(b"b")
    with pytest.raises(ValueError, match="finished"):
        builder.grow(2000)
    with pytest.raises(ValueError, match="finished once"):
        builder.finish()


def test_a_batch_can_be_renumbered():
    batch = build_batch([b"a"], producer_id=1, producer_epoch=0, base_sequence=5)
    set_producer(batch, 2, 3, 4)
    header, _ = check_produced(batch, 100)
    assert (header.producer_id, header.producer_epoch, header.base_sequence) == (2, 3, 4)


def finished(value):
    builder = BatchBuilder(len(value) + 100)
    builder.append(value)
    return builder.finish()


def test_memory_is_not_reused_while_a_view_of_it_lives():
    view = finished(b"a" * 500)[-101:-1]
    for _ in range(10):
        finished(b"b" * 500)
    assert view == b"a" * 100


def test_scratch_memory_is_writable_and_returns_to_the_pool():
    first, second = scratch(1000), scratch(1000)
    first[:], second[:] = b"a" * 1000, b"b" * 1000
    del first
    assert scratch(1000)[-100:] == b"a" * 100
    with pytest.raises(ValueError, match="no block"):
        scratch((32 << 20) + 1)


def test_batches_in_steady_state_touch_no_fresh_pages():
    value = b"x" * 1_000_000

    def page_faults_of_a_round():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        in_flight = [finished(value) for _ in range(16)]
        in_flight.clear()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert min(page_faults_of_a_round() for _ in range(4)) < 100


def test_headers_are_a_mapping_or_pairs_of_text_or_bytes():
    pairs = [("é", "ü".encode()), ("none", None), ("view", b"v")]
    mapping = {"é": "ü", "none": None, "view": memoryview(b"v")}
    assert encode_headers(mapping) == encode_headers(iter(pairs))
    assert encode_headers({}) == b""


@pytest.mark.parametrize("headers", [{"n": 5}, {b"n": b"v"}, {None: b"v"}, ("ab", "cd"), [("a",)]])
def test_other_headers_are_refused(headers):
    with pytest.raises(TypeError, match="header"):
        encode_headers(headers)
