"""Every decoder against damaged and random bytes. `scripts/asan` runs this under a sanitizer."""

import random
from contextlib import suppress

import lz4.frame
import pytest

from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.records import (
    HEADER_BYTES,
    OffsetMap,
    Record,
    RecordCursor,
    build_marker,
    check_produced,
    drop_all_records,
    drop_obsolete_records,
    first_at_or_after,
    headers,
    read_header,
    scan,
    set_producer,
    skip_to,
)
from tests.records.oracle import altered, exact, kafka_decode, kafka_encode

ROUNDS = 5000
SOUND = kafka_encode(
    [
        Record("t", 0, 0, 500, b"key", b"value" * 15, [("né", b"v"), ("", None)]),
        Record("t", 0, 1, 1 << 40, None, None),
        Record("t", 0, 2, 3, b"", b"x", [("last", b"header")]),
    ]
)
BODY = SOUND[HEADER_BYTES:]
MARKER = bytes(build_marker(1, 1, commit=False, coordinator_epoch=1, timestamp=0))


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(5):
            case 0:
                del data[at:]
            case 1:
                data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
            case 2:
                data[at : at + 10] = b"\xff" * rng.randrange(11)
            case _:
                data[at : at + 1] = rng.choice([b"\0", b"\1", b"\x7e", b"\x80", rng.randbytes(1)])
    return data


# Most keep the CRC right, so that the damage reaches the parsers behind it.
MUTATIONS = {
    "anywhere": lambda rng: mutate(SOUND * 2, rng),
    "header": lambda rng: altered(mutate(SOUND[:61], rng).ljust(61, b"\0")[:61] + BODY),
    "marker": lambda rng: altered(MARKER, mutate(MARKER[HEADER_BYTES:], rng)),
    "records": lambda rng: altered(SOUND, mutate(BODY, rng)),
    "compressed records": lambda rng: altered(
        SOUND, lz4.frame.compress(mutate(BODY, rng)), attributes=3
    ),
    "frame": lambda rng: altered(SOUND, mutate(lz4.frame.compress(BODY), rng), attributes=3),
    "random records": lambda rng: altered(SOUND, rng.randbytes(rng.randrange(40))),
    "random": lambda rng: rng.randbytes(rng.randrange(130)),
}


def compact(data):
    latest = OffsetMap(0, 1, bytes(16))
    with suppress(CorruptRecord):
        latest.note(data)
    drop_obsolete_records(data, latest, 2)


DECODERS = [
    compact,
    drop_all_records,
    read_header,
    headers,
    lambda data: skip_to(data, 4),
    lambda data: first_at_or_after(data, 1 << 50),
    lambda data: list(RecordCursor(data, "t", 0, 1)),
    lambda data: set_producer(data, 1, 2, 3),
]


@pytest.mark.parametrize("kind", MUTATIONS)
def test_bad_bytes_get_a_named_error_and_whatever_is_accepted_can_be_read(kind):
    rng = random.Random(kind)
    refused = 0
    for _ in range(ROUNDS):
        data = MUTATIONS[kind](rng)
        assert scan(exact(data)).length <= len(data)
        for decode in DECODERS:
            with suppress(CorruptRecord):
                decode(exact(data))
        try:
            check_produced(accepted := exact(data), 1000)
        except (CorruptRecord, MessageTooLarge):
            refused += 1
        else:
            assert list(RecordCursor(accepted, "t", 0, 0)) == kafka_decode(accepted)
    assert refused > ROUNDS // 2
