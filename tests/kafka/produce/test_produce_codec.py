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

from mq.kafka.body_reader import BodyReader
from mq.kafka.limits import MAX_ENTRIES
from mq.kafka.produce.codec import MAX_MESSAGE_BYTES, ProduceRequest
from mq.protocol.errors import InvalidRequest
from tests.kafka.producing import produce_request
from tests.kafka.raw import encode, mangled
from tests.records.oracle import seeded

VERSIONS = st.integers(3, 8)
I32 = st.integers(-(2**31), 2**31 - 1)
OFFSETS = st.integers(-1, 2**63 - 1)
TEXT = st.text(max_size=8)
OUTCOMES = st.tuples(st.sampled_from(ErrorCode), OFFSETS, OFFSETS, st.none() | TEXT)
SOUND = encode(produce_request([("a", [(0, b"xy"), (1, None)]), ("b", [(2, b"z")])]))


def topics_of(values):
    return st.lists(st.tuples(TEXT, st.lists(st.tuples(I32, values), max_size=3)), max_size=3)


def decode(body, version=8, entries_at_once=1):
    request = ProduceRequest(BodyReader(bytearray(body)), version)
    while not request.decode(entries_at_once):
        pass
    return request


def records_of(request):
    return [(t.name, [(p.number, bytes(p)) for p in t.partitions]) for t in request.topics]


def respond(topics, version):
    """`topics` is pairs of a name and its (partition, outcome) pairs."""
    asked = [(name, [(number, None) for number, _ in each]) for name, each in topics]
    request = decode(encode(produce_request(asked, version=version)), version)
    for topic, (_, each) in zip(request.topics, topics, strict=True):
        for records, (_, outcome) in zip(topic.partitions, each, strict=True):
            records.set_result(*outcome)
    return read_response(request.encode_response(0), version)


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
    request = decode(body, version)
    assert (request.transactional_id, request.acks) == (transactional_id, acks)
    assert (request.timeout_ms, records_of(request)) == (timeout_ms, expected)


@seeded
@given(topics_of(OUTCOMES), VERSIONS)
def test_kio_reads_a_response_as_it_was_meant(topics, version):
    layout = [(name, [number for number, _ in each]) for name, each in topics]
    outcomes = [outcome for _, each in topics for _, outcome in each]
    responses = respond(topics, version).responses
    assert [(t.name, [p.index for p in t.partition_responses]) for t in responses] == layout
    read = [partition for topic in responses for partition in topic.partition_responses]
    for theirs, ours in zip(read, outcomes, strict=True):
        assert (theirs.error_code, theirs.base_offset) == ours[:2]
        assert theirs.log_append_time is None
        assert version < 5 or theirs.log_start_offset == ours[2]
        assert version < 8 or theirs.error_message == ours[3]


def test_a_long_message_is_cut_between_characters():
    response = respond([("t", [(0, (2, -1, -1, "€" * 20_000))])], 8)
    (result,) = response.responses[0].partition_responses
    assert result.error_message == "€" * (MAX_MESSAGE_BYTES // 3)


def test_a_request_that_is_cut_anywhere_is_refused():
    for size in range(len(SOUND)):
        with pytest.raises(InvalidRequest):
            decode(SOUND[:size])


@pytest.mark.parametrize("count", [-1, MAX_ENTRIES + 1, 2**31 - 1])
def test_an_impossible_count_is_refused_at_once(count):
    for opening in (SOUND[:8], SOUND[:15]):
        with pytest.raises(InvalidRequest, match="a list of"):
            decode(opening + struct.pack(">i", count) + bytes(1 << 20))


def test_a_mangled_request_gets_a_named_error_or_lies_within_its_bytes():
    rng = random.Random(0)
    for _ in range(20_000):
        body = mangled(SOUND, rng)
        with suppress(InvalidRequest):
            request = decode(body, rng.choice([0, 1, 2, 3, 5, 8, 8, 8]), rng.randrange(1, 9))
            found = [records for _, each in records_of(request) for _, records in each]
            assert all(records in body for records in found)
            assert sum(map(len, found)) + 8 * len(found) < len(body)
            assert len(request.encode_response(0)) <= 5 * len(body)
