"""Envelopes from a ring, whose lengths are not to be trusted."""

import gc
import random
from contextlib import suppress

from mq.process.ring_port import RingPort
from mq.protocol.errors import InvalidRequest, UnsupportedVersion
from mq.protocol.wire import Header, Kind, decode_header
from mq.ring import RingWriter, create_ring
from mq.transport.loop import Loop

HEADER = Header(Kind.FETCH, 7, 1, 4).encode()
ENVELOPE = b"\x02id" + HEADER + b"body"


def mutate(rng, sound):
    changed = bytearray(sound[: rng.choice([len(sound), rng.randrange(len(sound))])])
    if changed:
        changed[rng.randrange(len(changed))] = rng.choice([0, 1, 255, rng.randrange(256)])
    return bytes(changed)


def test_a_mutated_header_is_refused_or_says_what_its_bytes_do():
    rng = random.Random(1)
    for _ in range(2000):
        frame = mutate(rng, HEADER)
        with suppress(InvalidRequest, UnsupportedVersion):
            header = decode_header(frame)
            assert header.kind == frame[3]
            assert header.encode() == frame[:10] + bytes(2) + frame[12:]


def test_a_mutated_envelope_is_refused_or_delivered_within_its_bounds():
    rng, delivered = random.Random(2), []
    for message in [ENVELOPE, *(mutate(rng, ENVELOPE) for _ in range(200))]:
        incoming, outgoing = create_ring(256), create_ring(256)
        port = RingPort(Loop(), incoming, outgoing, lambda *parts: delivered.append(parts))
        RingWriter(incoming).send(message)
        incoming.close()
        outgoing.close()
        with suppress(InvalidRequest, UnsupportedVersion):
            port.drain()
            client, _, body = delivered[-1]
            assert 1 + len(client) + len(HEADER) + len(body) == len(message)
        gc.collect(0)  # A port and its loop refer to each other, and hold descriptors.
    assert delivered[0] == (b"id", decode_header(HEADER), b"body")
