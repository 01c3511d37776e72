"""Whatever a client does with its rings, it harms nobody else and stores nothing corrupt."""

import os
import random
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

import mq
from mq.protocol import fetch, produce
from mq.protocol.wire import Header, Kind
from mq.shard.shm.port import MAX_IN_FLIGHT
from tests.records.batches import build_batch
from tests.shard.shm import ring_client as ring
from tests.shard.shm.ring_client import RingClient
from tests.waiting import eventually

_SCRIBBLER = """
import mmap, sys
fd, start, end, step = map(int, sys.argv[1:])
memory = mmap.mmap(fd, 0)
print(flush=True)
while True:
    for at in range(start, end, step):
        memory[at] ^= 1
        memory[at] ^= 1
"""


@contextmanager
def scribbling(memory, start, end, step):
    """Another process keeps flipping bits in a ring's data, and flipping them back."""
    numbers = map(str, (memory, ring.AT_DATA + start, ring.AT_DATA + end, step))
    command = [sys.executable, "-S", "-c", _SCRIBBLER, *numbers]
    with subprocess.Popen(command, pass_fds=[memory], stdout=subprocess.PIPE) as scribbler:
        try:
            scribbler.stdout.readline()
            yield
        finally:
            scribbler.kill()


def test_a_batch_changed_after_its_check_is_stored_whole_or_refused(wire, new_topic, read):
    name, values = new_topic(), [b"v" * 1000] * 200
    body = wire.produce_body(name, build_batch(values))
    with RingClient(wire) as client, scribbling(client.memories[0], 150_000, 150_001, 1):
        results = [produce.decode_reply(client.ask(body))[0] for _ in range(150)]
    stored = [result for result in results if isinstance(result, int)]
    assert all(isinstance(result, int | mq.CorruptRecord) for result in results)
    assert [record.value for record in read(name)] == values * len(stored)


def test_the_shard_writes_nothing_into_a_request(wire, new_topic):
    """It stamps each batch with its offset, which would show if it did not work on a copy."""
    body = wire.produce_body(new_topic(), build_batch([b"v"]))
    with RingClient(wire) as client:
        assert [produce.decode_reply(client.ask(body)) for _ in range(2)] == [[0], [1]]
        assert client.requests.find(body) > 0


def test_scribbling_on_replies_cannot_mark_a_log_damaged(wire, new_topic, read, unharmed):
    name, values = new_topic(), [b"v" * 1000] * 200
    wire.produce(name, build_batch(values))
    body = wire.fetch_body(name)
    with RingClient(wire, "fetch") as client, scribbling(client.memories[1], 150_000, 150_001, 1):
        for _ in range(150):
            ((_, found),) = fetch.decode_reply(client.ask(body))
            assert isinstance(found, fetch.Records)
    assert [record.value for record in read(name)] == values
    unharmed()


def test_nothing_of_an_aborted_record_reaches_the_ring(cluster, wire, new_topic, read):
    name = new_topic()
    with mq.Producer(cluster.servers, transactional_id=name) as producer:
        with suppress(KeyError), producer.transaction():
            producer.send(name, b"withdrawn" * 1000).result()
            raise KeyError
        with producer.transaction():
            producer.send(name, b"committed")
    eventually(lambda: read(name))
    body = fetch.encode_request(
        fetch.decode_request(memoryview(wire.fetch_body(name)))._replace(committed=True)
    )
    with RingClient(wire, "fetch") as client:
        assert b"committed" in client.ask(body)
        assert client.replies.find(b"withdrawn") == -1


def _record(client, size, following=0):
    client.requests[ring.AT_DATA : ring.AT_DATA + 8] = struct.pack("II", size, following)
    ring.put(client.requests, ring.AT_TAIL, 4096)


def _head_beyond_tail(client):
    ring.put(client.replies, ring.AT_HEAD, 1 << 40)
    client.send(b"")


FAULTS = {
    "tail": lambda client: ring.put(client.requests, ring.AT_TAIL, (1 << 64) - 8),
    "restart": lambda client: (ring.put(client.requests, ring.AT_RESTART, 3), _record(client, 16)),
    "head of replies": _head_beyond_tail,
    "length": lambda client: _record(client, 1 << 30),
    "endless message": lambda client: _record(client, 0, 1000),
    "huge message": lambda client: client.send(bytes(18 << 20)),
    "no header": lambda client: client.rings.writer.send(b"mq"),
    "size": lambda client: client.rings.writer.send(Header(Kind.PRODUCE, 1, 0, 9).encode()),
    "journal": lambda client: client.send(bytes(64), Kind.COORDINATOR_PRODUCE),
    "control": lambda client: client.send(b"{}", Kind.CONTROL),
    "other purpose": lambda client: client.send(bytes(64), Kind.FETCH),
}


def test_a_client_that_breaks_the_rules_is_dropped_and_its_memory_freed(wire, unharmed):
    for name, commit_fault in FAULTS.items():
        with RingClient(wire) as client:
            with suppress(mq.InvalidRequest):  # The ring is discarded while it is being written.
                commit_fault(client)
            client.ring_bell()
            eventually(client.is_dropped)
            assert name == "huge message" or client.used_bytes() <= 16 << 10, name
    unharmed()


def test_random_scribbles_store_nothing_corrupt(wire, new_topic, read, unharmed):
    name, dice = new_topic(), random.Random(7)
    body = wire.produce_body(name, build_batch([b"sound"]))
    counters = [ring.AT_TAIL, ring.AT_RESTART, ring.AT_HEAD, ring.AT_READER_SLEEPS]
    for _ in range(40):
        with RingClient(wire) as client, suppress(mq.InvalidRequest):
            client.ask(body)
            for _ in range(50):
                client.send(body)
                memory = dice.choice([client.requests, client.replies])
                at = dice.choice([dice.choice(counters), ring.AT_DATA + 8 * dice.randrange(64)])
                ring.put(memory, at, dice.choice([dice.getrandbits(64), 8 * dice.randrange(64)]))
                client.ring_bell()
    assert {record.value for record in read(name)} == {b"sound"}
    unharmed()


def test_a_ring_cannot_be_resized_under_the_shard(wire):
    with RingClient(wire) as client:
        for memory in client.memories:
            for size in 0, 1 << 30:
                with pytest.raises(PermissionError):
                    os.ftruncate(memory, size)


def test_a_bell_that_nobody_answers_never_blocks_the_shard(wire, new_topic, unharmed):
    body = wire.produce_body(new_topic(), build_batch([b"v"]))
    with RingClient(wire) as client:
        client.peer.setblocking(True)
        for _ in range(600):  # A socket takes under 300 rings.
            ring.put(client.replies, ring.AT_READER_SLEEPS, 1)
            client.send(body)
            while client.rings.reader.take() is None:
                assert not client.is_dropped()
                os.sched_yield()
        unharmed()


def test_a_flood_whose_replies_are_not_read_is_left_in_its_ring(wire, new_topic, unharmed):
    name = new_topic()
    wire.produce(name, build_batch([bytes(1000)] * 900))
    body = wire.fetch_body(name)
    with RingClient(wire, "fetch") as client:
        for _ in range(1000):
            client.send(body)
        unharmed()
        assert client.unread_bytes() > (1000 - 2 * MAX_IN_FLIGHT) * len(body)
        assert all(len(client.receive()) > 900_000 for _ in range(2 * MAX_IN_FLIGHT))


def test_a_client_that_stalls_on_its_replies_is_dropped(cluster, wire, new_topic):
    name = new_topic()
    wire.produce(name, build_batch([bytes(1000)] * 900))
    with RingClient(wire, "fetch") as client:
        for _ in range(20):
            client.send(wire.fetch_body(name))
        eventually(client.is_dropped)
        assert client.used_bytes() <= 16 << 10
    assert "read no reply" in cluster.log(1)
