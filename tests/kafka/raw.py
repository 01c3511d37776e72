"""A Kafka client that sends exactly what it is given, and reads replies with kio."""

import socket
import struct
from collections import deque
from io import BytesIO
from itertools import count

from kio.index import load_response_schema
from kio.serial import entity_reader, entity_writer

import mq
from mq.transport.address import Address

PATIENCE_SECONDS = 60


def encode(request):
    written = BytesIO()
    entity_writer(type(request))(written, request)
    return written.getvalue()


def frame(key, version, body, correlation_id=0, client_id=b"raw", flexible=False):
    header = struct.pack(">hhih", key, version, correlation_id, len(client_id)) + client_id
    whole = header + bytes(flexible) + body
    return struct.pack(">i", len(whole)) + whole


def mangled(body, rng):
    """A copy with a few bytes changed, added or taken out."""
    changed = bytearray(body)
    for _ in range(rng.randrange(1, 4)):
        at, byte = rng.randrange(len(changed)), rng.choice([0, 1, 2, 0x7F, 0x80, 0xFE, 0xFF])
        old, new = rng.choice([(1, 1), (1, 1), (1, 1), (2, 2), (4, 4), (0, 1), (1, 0)])
        changed[at : at + old] = [byte] * new
    return bytes(changed)


class RawClient:
    def __init__(self, address, tls=None, client_id="raw"):
        host, port = Address.parse(address)
        self.socket = socket.create_connection((host, port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._client_id = client_id.encode()
        self._ids = count(1)
        self._expected = deque()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.socket.close()

    def ask(self, request):
        self.send(request)
        return self.receive()

    def send(self, request, expect_reply=True):
        """A produce request with acks=0 is known to have no reply."""
        expect_reply = expect_reply and getattr(request, "acks", None) != 0
        key, version = request.__api_key__, request.__version__
        self.send_body(key, version, encode(request), request.__flexible__, expect_reply)

    def send_body(self, key, version, body, flexible=False, expect_reply=True):
        correlation_id = next(self._ids)
        if expect_reply:
            self._expected.append((correlation_id, key, version))
        self.send_bytes(frame(key, version, body, correlation_id, self._client_id, flexible))

    def send_bytes(self, data):
        self.socket.sendall(data)

    def receive(self):
        """The reply to the oldest unanswered request, which must have no byte to spare."""
        _, key, version = self._expected[0]
        schema, body = load_response_schema(key, version), self.receive_frame()
        start = 1 if schema.__header_schema__.__flexible__ else 0
        response, size = entity_reader(schema)(body, start)
        assert start + size == len(body)
        return response

    def receive_frame(self):
        """What follows the next reply's correlation id."""
        size, correlation_id = struct.unpack(">ii", self._read(8))
        if self._expected:
            assert correlation_id == self._expected.popleft()[0]
        return self._read(size - 4)

    def is_closed(self):
        """Waits for the node to close the connection, or to send something."""
        try:
            return self.socket.recv(1) == b""
        except ConnectionError:
            return True

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionResetError("The node has closed the connection.")
            data += more
        return bytes(data)


def coordinator_of(cluster):
    """The Kafka address of the active coordinator's node."""
    with mq.Admin(cluster.servers, credentials=cluster.credentials) as admin:
        return cluster.kafka_address(admin.describe_cluster().coordinator)


def leader_of(cluster, topic, partition=0):
    with mq.Admin(cluster.servers, credentials=cluster.credentials) as admin:
        return cluster.kafka_address(admin.describe_topic(topic).partitions[partition].leader)
