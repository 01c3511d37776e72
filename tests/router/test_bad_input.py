"""Bad input gets a named error, stores nothing, and leaves other clients alone."""

import random
import socket
import struct

import lz4.frame
import psutil
import pytest

import mq
from mq.protocol.errors import (
    Busy,
    CorruptRecord,
    InvalidRequest,
    MessageTooLarge,
    NotLeader,
    UnsupportedVersion,
)
from mq.protocol.limits import MAX_BODY_BYTES
from mq.protocol.wire import COORDINATOR, ROUTER, Header, Kind
from mq.records import HEADER_BYTES, set_producer
from mq.transport.address import Address
from tests.records.batches import build_batch
from tests.waiting import eventually
from tests.wire_client import WireClient


@pytest.fixture
def name(cluster, topic):
    """A topic that must hold nothing afterwards, on a node that must not have restarted."""
    name = topic()
    processes = cluster.processes(1)
    with mq.Admin(cluster.servers) as admin, mq.Producer(cluster.servers) as producer:
        admin.create_topic(name)
        yield name
        assert producer.send(name, b"good").result().offset == 0
    assert cluster.processes(1) == processes


@pytest.fixture
def client(cluster):
    with WireClient(cluster.address(1)) as client:
        yield client


def with_records(batch, records):
    """The batch with other bytes for its records, and a length and CRC that fit them."""
    forged = batch[:HEADER_BYTES] + records
    struct.pack_into(">i", forged, 8, len(forged) - 12)
    set_producer(forged, -1, -1, -1)
    return forged


def header(kind=Kind.PRODUCE, route=0, size=0):
    return Header(kind, 1, route, size).encode()


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ([b""], InvalidRequest),
        ([b"GET / HTTP/1.1\r\n"], InvalidRequest),
        ([bytes(1 << 20)] * 3, InvalidRequest),
        ([b"mq\x09" + header()[3:]], UnsupportedVersion),
        ([header(kind=99)], InvalidRequest),
        ([header(kind=Kind.ERROR)], InvalidRequest),
        ([header(size=10)], InvalidRequest),
        ([header(size=2), b"abc"], InvalidRequest),
        ([header(size=3), b"abc"], InvalidRequest),
        ([header(size=MAX_BODY_BYTES + 1), bytes(MAX_BODY_BYTES + 1)], MessageTooLarge),
        ([header(route=99)], NotLeader),
        ([header(route=ROUTER)], InvalidRequest),
        ([header(Kind.FETCH, size=11), bytes(11)], InvalidRequest),
        ([header(Kind.CONTROL, 0, 2), b"{]"], InvalidRequest),
        ([header(Kind.CONTROL, ROUTER, 2), b"\xff\xfe"], InvalidRequest),
        ([header(Kind.CONTROL, COORDINATOR, 2), b"{}"], InvalidRequest),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_garbage_message_gets_a_named_error(client, name, frames, error):
    client.socket.send_multipart(frames)
    assert type(client.receive()) is error
    assert client.locate(name), "the connection is still good"


def test_random_bodies_are_each_answered(client, name):
    rng = random.Random(1)
    good = client.produce_body(name, build_batch([b"value"] * 3))
    for _ in range(300):
        body = bytearray(good[: rng.randrange(len(good))]) + rng.randbytes(rng.randrange(8))
        kind = rng.choice([Kind.PRODUCE, Kind.FETCH, Kind.CONTROL])
        assert client.ask(kind, rng.choice([0, ROUTER, COORDINATOR]), body) is not None


def test_a_wrong_crc_is_refused(client, name):
    batch = build_batch([b"value"])
    batch[-2] ^= 1
    assert type(*client.produce(name, batch)) is CorruptRecord


def test_broken_record_framing_under_a_right_crc_is_refused(client, name):
    batch = build_batch([b"value", b"value"])
    assert type(*client.produce(name, with_records(batch, batch[HEADER_BYTES:-3]))) is CorruptRecord


def test_a_record_above_the_topics_limit_is_refused(client, name):
    assert type(*client.produce(name, build_batch([bytes((1 << 20) + 1)]))) is MessageTooLarge


def test_lz4_bombs_are_refused_and_only_the_first_few_are_opened(client, name):
    compressed = build_batch([bytes(1000)], compression="lz4")
    bomb = with_records(compressed, lz4.frame.compress(bytes(64 << 20), store_size=False))
    results = client.produce(name, *[bomb] * 5)
    assert list(map(type, results)) == [MessageTooLarge] * 2 + [Busy] * 3


@pytest.mark.parametrize("bad_name", ["../x", "a/b", "", "a\x1b[2J"])
def test_a_topic_name_cannot_be_a_path(cluster, client, bad_name):
    with mq.Admin(cluster.servers) as admin, pytest.raises(mq.InvalidConfig, match="topic name"):
        admin.create_topic(bad_name)


def test_bytes_that_are_not_zeromq_cost_only_their_connection(cluster, name):
    with socket.create_connection(Address.parse(cluster.address(1))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + random.Random(2).randbytes(4096))


def test_garbage_on_a_shards_peer_port_is_ignored(cluster, name):
    shard = psutil.Process(cluster.processes(1)["shard-0"])
    (port,) = [c.laddr.port for c in shard.net_connections() if c.status == psutil.CONN_LISTEN]
    with WireClient(f"127.0.0.1:{port}") as stranger:
        stranger.socket.send_multipart([b"not a pull", b"at all"])
        eventually(lambda: "not replication" in cluster.log(1))
