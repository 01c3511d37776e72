"""Whatever a client or a peer sends, a shard serves it or refuses it, and its log stays sound."""

from contextlib import suppress
from random import Random

import pytest

from mq.protocol import fetch, produce
from mq.protocol.errors import Error
from mq.protocol.wire import Kind
from mq.records import RecordCursor
from tests.records.batches import build_batch
from tests.records.oracle import exact
from tests.replica.stage import PARTITION, Stage

SEEDS = range(3)
EXTREMES = (b"\0", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x80")
EXTREMES += (b"\xff" * 7 + b"\x7f", bytes(7) + b"\x80", bytes(8))


def mangled(random, message):
    """Most often near its start, where the lengths and offsets are."""
    message = bytearray(message)
    at = random.randrange(min(len(message), random.choice((40, 100, 1000))))
    match random.randrange(6):
        case 0:
            del message[at:]
        case 1:
            message[at:at] = random.randbytes(random.randint(1, 60))
        case 2 | 3:
            message[at] ^= 1 << random.randrange(8)
        case _:
            extreme = random.choice(EXTREMES)[: len(message) - at]
            message[at : at + len(extreme)] = extreme
    return memoryview(exact(message)).cast("B")


def stored_values(log):
    offset, values = log.start_offset, []
    while read := log.plan_read(offset, log.end_offset, 1 << 20):
        buffer = bytearray(read.size)
        size, next_offset = read.into(memoryview(buffer), True)
        read.close()
        values += [record.value for record in RecordCursor(buffer[:size], "", 0, offset)]
        offset = next_offset
    return values


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Kind.PRODUCE, Kind.COORDINATOR_PRODUCE])
def test_mangled_produce_requests_are_answered_and_store_only_sound_batches(kind, seed):
    stage, random, answers = Stage(nodes=1, min_isr=1), Random(seed), set()
    for _ in range(300):
        batches = [build_batch([b"sent"] * random.randint(1, 3)) for _ in range(2)]
        if kind is Kind.PRODUCE:
            sizes = [(PARTITION, len(batch)) for batch in batches]
            table = produce.encode_table(True, sizes, tell_starts=random.random() < 0.5)
            body = b"".join([table, *batches])
        else:
            body = produce.encode_coordinator_request(1, [(PARTITION, each) for each in batches])
        answers.add(type(stage.call(1, kind, mangled(random, body), bytes).result))
    assert bytes in answers
    assert type(None) not in answers
    assert set(stored_values(stage[1].log)) == {b"sent"}


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_fetches_leave_the_next_one_its_records(seed):
    stage, random = Stage(nodes=1, min_isr=1), Random(seed)
    for _ in range(10):
        stage.produce(1, b"a", b"b")
    for _ in range(500):
        position = fetch.Position(PARTITION, 0, random.randrange(22), random.choice((None, 0)))
        request = fetch.Fetch(0, random.choice((1, 1000)), [position], random.random() < 0.5, 0, 0)
        body = mangled(random, fetch.encode_request(request))
        stage.call(1, Kind.FETCH, body, fetch.decode_reply, random.choice((None, b"one")))
    stage.wait(0.5)
    assert stage.fetch(1).result == [b"a", b"b"] * 10


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("node_id", "method"), [(1, "peer_request"), (2, "peer_response")])
def test_mangled_replica_fetches_and_replies_alter_no_record(node_id, method, seed):
    """Peers are trusted, so a mangled number may end a session for good: each stage is brief."""
    random = Random(seed)
    for _ in range(25):
        stage = Stage(nodes=2)
        stage.produce(1, b"sent")
        stage.produce(1, b"sent")
        receive = getattr(stage[node_id].host, method)

        def mangle(peer, message, receive=receive):
            with suppress(Error):
                receive(peer, mangled(random, message))
            if random.random() < 0.8:  # The session may go on, if that one was refused.
                receive(peer, message)

        setattr(stage[node_id].host, method, mangle)
        for _ in range(4):
            stage.produce(1, b"sent")
            stage.wait(0.25)
        log = stage[1].log  # A mangled number may also ask for a deletion.
        assert stored_values(log) == [b"sent"] * (6 - log.start_offset)
        assert set(stored_values(stage[2].log)) <= {b"sent"}
