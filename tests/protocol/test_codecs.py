"""Every message survives its codec, and no bytes get anything from a decoder but a named error."""

import struct
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.protocol import control, fetch, produce, replication, wire
from mq.protocol.errors import Error, Failure, NotEnoughReplicas, UnsupportedVersion
from mq.protocol.metadata import PartitionId
from tests.protocol import shard_side

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def unsigned(bits):
    return st.integers(0, (1 << bits) - 1)


partitions = st.builds(PartitionId, unsigned(53), unsigned(32))
positions = st.builds(
    fetch.Position, partitions, unsigned(31), unsigned(63), st.none() | unsigned(31)
)
notices = st.one_of(
    st.builds(fetch.Diverged, st.none() | unsigned(31), unsigned(63)),
    st.builds(fetch.Expired, unsigned(63), st.binary()),
    st.builds(fetch.Refused, st.builds(Failure, unsigned(8), st.text(), st.booleans())),
)

fetches = st.builds(
    fetch.Fetch,
    unsigned(32),
    unsigned(32),
    st.lists(positions),
    st.booleans(),
    unsigned(32),
    unsigned(64),
)

POSITION = fetch.Position(PartitionId(1, 2), 3, 4, None)
STANDING = fetch.POSITION.pack(*POSITION.fields()) + struct.pack("<qq", 7, 8)
ONE_POSITION = "0100000000000000 02000000 03000000 0400000000000000 ffffffff"
REQUESTS = msgspec.json.Decoder(control.CoordinatorRequest)

# Each decoder, a message for it, and that message's bytes in wire version 2.
SAMPLES = [
    (
        wire.decode_header,
        wire.Header(wire.Kind.FETCH, 7, 1, 256).encode(),
        "6d71 02 02 07000000 0100 0000 00010000",
    ),
    (
        produce.decode_reply,
        shard_side.encode_produce_reply([5, NotEnoughReplicas("x")]),
        "0500000000000000 00000000 0000000000000000 19000000" + b'{"code":14,"message":"x"}'.hex(),
    ),
    (
        fetch.decode_request,
        fetch.encode_request(
            fetch.Fetch(500, 256, [POSITION], committed=True, session=7, sequence=9)
        ),
        "f4010000 00010000 01 07000000 0900000000000000" + ONE_POSITION,
    ),
    (
        fetch.decode_reply,
        shard_side.encode_records_opening(POSITION, 2, 5, (6, 3, 1)) + b"ab",
        ONE_POSITION
        + "00 0600000000000000 0300000000000000 0100000000000000"
        + "0500000000000000 02000000 6162",
    ),
    (
        replication.decode_request,
        replication.encode_replica_fetch(
            replication.ReplicaFetch(replication.ShardId(2, 1), 3, 4, 5, STANDING)
        ),
        "02 02000000 0300000000000000 0100 0400000000000000 0500000000000000"
        + ONE_POSITION
        + "0700000000000000 0800000000000000",
    ),
    (
        replication.decode_reply,
        replication.encode_reply_opening(4, 5),
        "02 0400000000000000 0500000000000000",
    ),
    (
        lambda body: wire.decode_json(body, REQUESTS),
        msgspec.json.encode(control.DeleteTopic(9)),
        b'{"type":"DeleteTopic","id":9}'.hex(),
    ),
]


@pytest.mark.parametrize(("decode", "message", "expected"), SAMPLES, ids=range(len(SAMPLES)))
def test_the_bytes_of_version_2_stay_as_they_are(decode, message, expected):
    assert message == bytes.fromhex(expected)
    assert decode(memoryview(message))


@settings(quick, max_examples=600)
@given(st.sampled_from(SAMPLES), st.data())
def test_a_mangled_message_decodes_or_gets_a_named_error(sample, data):
    decode, message, _ = sample
    start = data.draw(st.integers(0, len(message)))
    end = data.draw(st.integers(start, len(message)))
    mangled = message[:start] + data.draw(st.binary(max_size=40)) + message[end:]
    with suppress(Error):
        assert decode(memoryview(mangled)) is not None


def test_json_nested_without_end_gets_a_named_error():
    with pytest.raises(Error, match="malformed"):
        wire.decode_json(b'{"type":"DeleteTopic","x":' + b"[" * 500_000, REQUESTS)


@pytest.mark.parametrize("version", [1, 3])
def test_another_version_is_refused_by_name(version):
    header = bytearray(wire.UNREADABLE.encode())
    header[2] = version
    with pytest.raises(UnsupportedVersion, match=f"wire version {version}"):
        wire.decode_header(header)


def test_an_error_from_a_later_release_keeps_its_message():
    error = Failure(9999, "new").error()
    assert (type(error), str(error)) == (Error, "new")


@quick
@given(st.booleans(), st.lists(st.tuples(partitions, st.binary()), min_size=1))
def test_produce_requests_round_trip(wait_for_isr, batches):
    sizes, placed_for = [(p, len(batch)) for p, batch in batches], list(range(len(batches)))
    table = produce.encode_table(wait_for_isr, sizes, placed_for=placed_for)
    body = table + b"".join(batch for _, batch in batches)
    mode = shard_side.Mode(wait_for_isr)
    assert shard_side.decode_produce(memoryview(body)) == (mode, batches, placed_for)


@quick
@given(fetches)
def test_fetch_requests_round_trip(request):
    assert fetch.decode_request(memoryview(fetch.encode_request(request))) == request


@quick
@given(st.lists(st.tuples(positions, notices)))
def test_notices_round_trip(sections):
    assert fetch.decode_reply(b"".join(fetch.encode_notice(*s) for s in sections)) == sections
