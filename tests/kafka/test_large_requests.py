"""A request with very many entries holds up no other client."""

import socket
import struct
from dataclasses import fields, is_dataclass

import pytest
from kio.index import load_request_schema
from kio.schema.api_versions.v0 import ApiVersionsRequest

import mq
from mq.kafka.body_reader import BodyReader
from mq.kafka.decoding import blanks, shape_of
from mq.kafka.fetch import codec as fetch
from mq.kafka.produce import codec as produce
from mq.protocol.sendfile import LogOffsets
from mq.testing import Cluster
from tests.faults.observing import paused
from tests.kafka.raw import RawClient, encode, frame

ENTRIES = 15_000
LIGHT_REQUESTS = 8
SO_TIMESTAMPNS = 35


@pytest.fixture(scope="module")
def node():
    with Cluster(kafka=True) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("known")
        yield cluster


def naming(schema, count, number=0):
    """An entity whose first array has `count` entries, each about a name that nothing can have."""
    values = blanks(schema)
    for field in fields(schema):
        item, is_array, _ = shape_of(field)
        if is_array and count:
            make = (
                (lambda n, item=item: naming(item, 0, n)) if is_dataclass(item) else "? {}".format
            )
            values[field.name], count = tuple(map(make, range(count))), 0
        elif is_array and field.name == "partitions":
            values[field.name] = (item(**blanks(item)),)
        elif field.name == "acks":
            values[field.name] = 1
        elif field.metadata.get("kafka_type") == "string" and not is_array:
            values[field.name] = f"? {number}"
    return schema(**values)


def arrival_ns(client):
    """When its next byte came, by the kernel's clock, however late this looks."""
    _, ((_, _, stamp),), _, _ = client.socket.recvmsg(1, 64, socket.MSG_PEEK)
    seconds, nanoseconds = struct.unpack("qq", stamp)
    return seconds * 10**9 + nanoseconds


@pytest.mark.parametrize(
    ("key", "version"),
    [(0, 8), (1, 11), (2, 5), (3, 8), (20, 3), (21, 1), (32, 2)],
)
def test_another_clients_requests_are_answered_in_the_meantime(node, key, version):
    address = node.kafka_address(1)
    with RawClient(address) as heavy, RawClient(address) as light:
        for client in heavy, light:
            client.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            client.ask(ApiVersionsRequest())
        request = naming(load_request_schema(key, version), ENTRIES)
        body = encode(request)
        with paused(node.processes(1)["kafka"]):
            heavy.send_body(key, version, body, request.__flexible__)
            light.send_bytes(frame(18, 0, b"") * LIGHT_REQUESTS)
        for _ in range(LIGHT_REQUESTS - 1):
            light.receive_frame()
        assert arrival_ns(light) < arrival_ns(heavy)
        assert heavy.receive_frame().count(b"? ") >= ENTRIES


def test_the_codecs_of_produce_and_fetch_can_pause_at_every_entry():
    def body(key, version):
        return BodyReader(bytearray(encode(naming(load_request_schema(key, version), 100))))

    request = produce.ProduceRequest(body(0, 8), 8)
    assert not any(request.decode(1) for _ in range(99))
    fetched = fetch.FetchedPartition("t", 0, 0, LogOffsets(0, 0, 0), [])
    for steps in (
        fetch.decode_request(body(1, 11), 11),
        fetch.encode_response(11, 0, [fetched] * 100),
    ):
        assert list(steps).count(None) >= 100
