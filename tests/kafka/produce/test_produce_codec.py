"""The codec of Produce, with kio as the judge."""

import random
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kio.index import load_response_schema
from kio.schema.errors import ErrorCode
from kio.serial import entity_reader

from mq.kafka.pacing import at_once
from mq.kafka.produce.codec import (
    MAX_ENTRIES,
    MAX_MESSAGE_BYTES,
    PartitionResult,
    decode_request,
    encode_response,
)
from mq.protocol.errors import InvalidRequest
from tests.kafka.producing import produce_request
from tests.kafka.raw import encode
from tests.records.oracle import seeded

VERSIONS = st.integers(3, 8)
I32 = st.integers(-(2**31), 2**31 - 1)
OFFSETS = st.integers(-1, 2**63 - 1)
TEXT = st.text(max_size=8)
OUTCOMES = st.builds(
    PartitionResult, st.sampled_from(ErrorCode), OFFSETS, OFFSETS, st.none() | TEXT
)
SOUND = encode(produce_request([("a", [(0, b"xy"), (1, None)]), ("b", [(2, b"z")])]))


def topics_of(values):
    return st.lists(st.tuples(TEXT, st.lists(st.tuples(I32, values), max_size=3)), max_size=3)


def read_response(body, version):
    response, size = entity_reader(load_response_schema(0, version))(body, 0)
    assert size == len(body)
    return response


@seeded
@given(
    topics_of(st.none() | st.binary(max_size=9)),
    st.integers(-(2**15), 2**15 - 1),
    I32,
    VERSIONS,
    st.none() | TEXT,
)
def test_a_request_is_read_as_kio_wrote_it(topics, acks, timeout_ms, version, transactional_id):
    body = encode(produce_request(topics, acks, timeout_ms, version, transactional_id))
    expected = [(name, [(n, records or b"") for n, records in each]) for name, each in topics]
    assert at_once(decode_request(memoryview(body), version)) == (
        transactional_id,
        acks,
        timeout_ms,
        expected,
    )


@seeded
@given(topics_of(OUTCOMES), VERSIONS)
def test_kio_reads_a_response_as_it_was_meant(topics, version):
    layout = [(name, [number for number, _ in each]) for name, each in topics]
    outcomes = [outcome for _, each in topics for _, outcome in each]
    responses = read_response(
        at_once(encode_response(layout, outcomes, version)), version
    ).responses
    assert [(t.name, [p.index for p in t.partition_responses]) for t in responses] == layout
    read = [partition for topic in responses for partition in topic.partition_responses]
    for theirs, ours in zip(read, outcomes, strict=True):
        assert (theirs.error_code, theirs.base_offset) == ours[:2]
        assert theirs.log_append_time is None
        assert version < 5 or theirs.log_start_offset == ours.log_start_offset
        assert version < 8 or theirs.error_message == ours.message


def test_a_long_message_is_cut_between_characters():
    body = at_once(encode_response([("t", [0])], [PartitionResult(2, message="€" * 20_000)], 8))
    (result,) = read_response(body, 8).responses[0].partition_responses
    assert result.error_message == "€" * (MAX_MESSAGE_BYTES // 3)


def test_a_request_that_is_cut_anywhere_is_refused():
    for size in range(len(SOUND)):
        with pytest.raises(InvalidRequest):
            at_once(decode_request(memoryview(SOUND[:size]), 8))


@pytest.mark.parametrize("count", [-1, MAX_ENTRIES + 1, 2**31 - 1])
def test_an_impossible_count_is_refused_at_once(count):
    for opening in (SOUND[:8], SOUND[:15]):
        with pytest.raises(InvalidRequest, match="a list of"):
            at_once(
                decode_request(memoryview(opening + struct.pack(">i", count) + bytes(1 << 20)), 8)
            )


def test_changed_bytes_get_nothing_but_a_named_error():
    rng = random.Random(0)
    for _ in range(3000):
        body = bytearray(SOUND)
        body[rng.randrange(len(body))] = rng.choice([0, 1, 0x7F, 0x80, 0xFE, 0xFF])
        with suppress(InvalidRequest):
            request = at_once(decode_request(memoryview(body), 8))
            assert sum(len(r) for topic in request.topics for _, r in topic.partitions) < len(body)
