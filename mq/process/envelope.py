"""A request or a reply as it lies in a ring: the client it belongs to, then its header and body.

| size of the client's id u8 | the id | wire header | body |
"""

from typing import NamedTuple

from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.wire import HEADER_BYTES

MAX_MESSAGE_BYTES = MAX_REPLY_BYTES
"""The largest reply leaves room for what goes before it."""


class Envelope(NamedTuple):
    client: bytes
    header: bytes
    body: memoryview


def envelope_prefix(client: bytes, header: bytes) -> bytes:
    """What goes before the body."""
    return bytes((len(client),)) + client + header


def envelope_prefix_bytes(client: bytes) -> int:
    return 1 + len(client) + HEADER_BYTES


def decode_envelope(message: memoryview) -> Envelope:
    header_at = 1 + message[0]
    body_at = header_at + HEADER_BYTES
    client, header = message[1:header_at], message[header_at:body_at]
    return Envelope(client.tobytes(), header.tobytes(), message[body_at:])
