"""Our Fetch codec against kio's."""

import random
from contextlib import suppress
from datetime import timedelta
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kio.index import load_response_schema
from kio.serial import entity_reader

from mq.kafka.body_reader import BodyReader
from mq.kafka.call import FileRange
from mq.kafka.fetch.codec import VERSIONS, FetchedPartition, decode_request, encode_response
from mq.kafka.pacing import at_once
from mq.protocol.errors import InvalidRequest
from mq.protocol.sendfile import LogOffsets
from tests.kafka.fetching import fetch_request, make
from tests.kafka.raw import encode, mangled

quickly = settings(max_examples=80, derandomize=True, deadline=None)
versions = st.sampled_from(VERSIONS)
int32 = st.integers(-(1 << 31), (1 << 31) - 1)
int64 = st.integers(-(1 << 63), (1 << 63) - 1)
names = st.text(max_size=4)

FILE = bytes(range(256))
ranges = st.builds(FileRange, st.just(0), st.integers(0, 100), st.integers(0, 100))
pieces = st.lists(st.binary(max_size=9) | st.just(FILE * 200) | ranges, max_size=3)


def decode(body, version):
    return at_once(decode_request(BodyReader(bytearray(body)), version))


def joined(parts):
    return b"".join(FILE[p.offset :][: p.size] if isinstance(p, FileRange) else p for p in parts)


@quickly
@given(
    version=versions,
    numbers=st.tuples(st.integers(0, (1 << 31) - 1), int32, int32, st.booleans(), int32, int32),
    topics=st.dictionaries(
        names,
        st.dictionaries(int32, st.tuples(int32, int64, int32), max_size=3),
        max_size=3,
    ),
    forgotten=st.lists(st.tuples(names, int32), max_size=3),
)
def test_a_request_is_read_as_kio_wrote_it(version, numbers, topics, forgotten):
    schema = import_module(f"kio.schema.fetch.v{version}.request")
    wait_ms, min_bytes, max_bytes, committed, session_id, session_epoch = numbers

    def row(number, asked):
        epoch, offset, limit = asked
        others = {"current_leader_epoch": epoch, "partition_max_bytes": limit}
        return make(schema.FetchPartition, partition=number, fetch_offset=offset, **others)

    forgotten = forgotten if version >= 7 else []
    request = make(
        schema.FetchRequest,
        replica_id=3,
        max_wait=timedelta(milliseconds=wait_ms),
        min_bytes=min_bytes,
        max_bytes=max_bytes,
        isolation_level=int(committed),
        session_id=session_id,
        session_epoch=session_epoch,
        topics=tuple(
            schema.FetchTopic(topic=name, partitions=tuple(row(*each) for each in rows.items()))
            for name, rows in topics.items()
        ),
        forgotten_topics_data=tuple(
            schema.ForgottenTopic(topic=name, partitions=(number,)) for name, number in forgotten
        ),
        rack_id="north",
    )
    partitions = {
        (name, number): asked if version >= 9 else (-1, *asked[1:])
        for name, rows in topics.items()
        for number, asked in rows.items()
    }
    expected = numbers if version >= 7 else (*numbers[:4], 0, -1)
    read = decode(encode(request), version)
    limits = read.max_wait_ms, read.min_bytes, read.max_bytes
    assert (*limits, read.committed, read.session_id, read.session_epoch) == expected
    positions = {key: (p.leader_epoch, p.offset, p.max_bytes) for key, p in read.partitions.items()}
    assert (positions, read.forgotten) == (partitions, forgotten)


@quickly
@given(
    version=versions,
    session_id=int32,
    found=st.lists(
        st.tuples(
            st.sampled_from(["a", "é"]),
            int32,
            st.integers(0, 9),
            st.builds(LogOffsets, int64, int64, int64),
            pieces,
        ),
        max_size=4,
    ),
)
def test_kio_reads_a_response_as_it_was_meant(version, session_id, found):
    fetched = [FetchedPartition(*each) for each in found]
    body = joined(at_once(encode_response(version, session_id, fetched)))
    response, size = entity_reader(load_response_schema(1, version))(body, 0)
    assert size == len(body)
    assert getattr(response, "session_id", session_id) == session_id
    read = [(topic.topic, each) for topic in response.responses for each in topic.partitions]
    for (name, each), meant in zip(read, found, strict=True):
        start = each.log_start_offset if version >= 5 else meant[3].start_offset
        marks = LogOffsets(start, each.last_stable_offset, each.high_watermark)
        assert (name, each.partition_index, each.error_code, marks) == meant[:4]
        assert each.records == joined(meant[4])
        assert getattr(each, "preferred_read_replica", -1) == -1


@pytest.mark.parametrize("version", [4, 5, 7, 9])
def test_a_request_that_is_cut_anywhere_is_refused(version):
    body = memoryview(encode(fetch_request("orders", {0: 1, 1: 2}, version=version)))
    for length in range(len(body)):
        with pytest.raises(InvalidRequest):
            decode(body[:length], version)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_mangled_request_is_refused_or_names_no_more_than_it_has_room_for(version):
    rng = random.Random(version)
    sound = encode(fetch_request("orders", {0: 1, 1: 2}, version=version))
    for _ in range(2500):
        body = mangled(sound, rng)
        with suppress(InvalidRequest):
            request = decode(body, version)
            assert 16 * len(request.partitions) + 4 * len(request.forgotten) < len(body)
