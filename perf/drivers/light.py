"""Many connections that each wait for their acknowledgement, at so little cost that the broker is
what is measured. It speaks Kafka's Produce, or mq's own as ZMTP over plain TCP.

This module connects and makes the request, and `closed_loop.c` repeats it. The request has one
batch for partition 0, with `acks=all` and no producer id.
"""

import ctypes
import os
import socket
import struct
import sys
import time
from typing import NamedTuple

from mq.client.tooling import ControlClient, Operation
from mq.protocol import produce
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Header, Kind
from mq.records import RECORD_FRAMING_BYTES, BatchBuilder, set_producer
from mq.transport.address import Address
from perf.drivers.protocol import Order, carry_out, read_order
from perf.peers.install import closed_loop_library

_TIMEOUT_SECONDS = 30
_RECEIVED_BYTES = 4096
_KAFKA_PRODUCE_VERSION = 7

_ZMTP_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_ZMTP_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
_MORE, _LONG, _COMMAND = 1, 2, 4


class _Dialogue(NamedTuple):
    request: bytes
    reply: bytes
    """A successful one, with offsets of 0."""

    offsets_at: tuple[int, ...]
    """Where the reply has an offset, whose 8 bytes may be anything."""


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("request", ctypes.c_char_p),
        ("request_bytes", ctypes.c_size_t),
        ("model", ctypes.c_char_p),
        ("mask", ctypes.c_char_p),
        ("reply_bytes", ctypes.c_size_t),
        ("received", ctypes.c_void_p),
        ("received_capacity", ctypes.c_size_t),
    )


def main() -> None:
    order = read_order()
    is_native = sys.argv[1] == "native"
    request, reply, offsets_at = (_native if is_native else _kafka)(order, _batch(order))
    mask = bytearray(b"\xff" * len(reply))
    for at in offsets_at:
        mask[at : at + 8] = bytes(8)
    received = ctypes.create_string_buffer(_RECEIVED_BYTES)
    exchange = _Exchange(
        *(request, len(request), reply, bytes(mask), len(reply)),
        *(ctypes.addressof(received), len(received)),
    )
    connections = [_connect(Address.parse(order.servers), is_native) for _ in range(order.waiting)]
    fds = (ctypes.c_int * len(connections))(*(each.fileno() for each in connections))
    run = ctypes.CDLL(str(closed_loop_library())).run_closed_loop
    run.restype = ctypes.c_int64

    def load(seconds: float) -> tuple[int, float]:
        began = time.monotonic()
        replies = run(fds, len(fds), ctypes.byref(exchange), ctypes.c_double(seconds))
        if replies < 0:
            last = received.raw.rstrip(b"\0")
            sys.exit(f"{os.strerror(-replies)}. It last read {last!r}, and expects {reply!r}.")
        return replies * order.batch_records, time.monotonic() - began

    carry_out(load)


def _batch(order: Order) -> bytes:
    values = order.values()[: order.batch_records]
    builder = BatchBuilder(1024 + len(values) * (order.load.size_bytes + RECORD_FRAMING_BYTES))
    for value in values:
        builder.append(value, timestamp=time.time_ns() // 10**6)
    batch = builder.finish()
    set_producer(batch, -1, -1, -1)
    return bytes(batch)


def _kafka(order: Order, batch: bytes) -> _Dialogue:
    name = order.topic.encode()
    partition = struct.pack(f">ih{len(name)}sii", 1, len(name), name, 1, 0)
    header = struct.pack(">hhih4s", 0, _KAFKA_PRODUCE_VERSION, 1, 4, b"perf")
    no_transaction, acks, no_append_time = -1, -1, -1
    options = struct.pack(">hhi", no_transaction, acks, 1000 * _TIMEOUT_SECONDS)
    request = _sized(header + options + partition + _sized(batch))
    # After the partition: the error, base offset, append time, start offset and throttle time.
    reply = _sized(header[4:8] + partition + struct.pack(">hqqqi", 0, 0, no_append_time, 0, 0))
    return _Dialogue(request, reply, (len(reply) - 28, len(reply) - 12))


def _sized(body: bytes) -> bytes:
    return len(body).to_bytes(4, "big") + body


def _native(order: Order, batch: bytes) -> _Dialogue:
    def find_partition(client: ControlClient) -> Operation[tuple[PartitionId, int]]:
        (topic,) = (yield from client.metadata([order.topic])).topics
        leader = client.leader(topic, 0)
        assert leader
        return PartitionId(topic.id, 0), leader[1]

    with ControlClient(order.servers, _TIMEOUT_SECONDS) as client:
        partition, route = client.run(find_partition(client))
    body = produce.encode_table(True, [(partition, len(batch))]) + batch
    header = Header(Kind.PRODUCE, 1, route, len(body))
    # A result is the base offset, and the size of a failure.
    result = bytes(12)
    reply = _frame(header.reply(len(result)), _MORE) + _frame(result)
    return _Dialogue(_frame(header.encode(), _MORE) + _frame(body), reply, (len(reply) - 12,))


def _frame(body: bytes, flags: int = 0) -> bytes:
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return struct.pack(">BQ", flags | _LONG, len(body)) + body


def _connect(address: Address, is_native: bool) -> socket.socket:
    connection = socket.create_connection((address.host, address.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if is_native:
        connection.sendall(_ZMTP_GREETING)
        connection.recv(len(_ZMTP_GREETING), socket.MSG_WAITALL)
        connection.sendall(_frame(_ZMTP_READY, _COMMAND))
        _, ready_bytes = connection.recv(2, socket.MSG_WAITALL)
        connection.recv(ready_bytes, socket.MSG_WAITALL)
    return connection


if __name__ == "__main__":
    main()
