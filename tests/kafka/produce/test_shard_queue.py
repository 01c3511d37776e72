"""Batches between a connection and a shard whose answers the test times and spoils."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
from kio.schema.produce.v8 import ProduceResponse
from kio.serial import entity_reader

from mq.auth.authorizer import Authorizer
from mq.kafka.apis import Api
from mq.kafka.produce import retries
from mq.kafka.produce.handler import ProduceHandler
from mq.kafka.shard_client import ShardClient
from mq.log.producer_table import ProducerTable
from mq.process.ring_port import RingPort, envelope_prefix
from mq.process.supervision import RingPair
from mq.protocol.errors import Busy, Error, NotEnrolled, NotLeader, TimedOut
from mq.protocol.view import View
from mq.records import read_header
from mq.ring import create_ring
from tests.kafka.producing import results_of, to_first_partition
from tests.kafka.raw import encode, frame
from tests.kafka.rig import Rig
from tests.log.rig import in_transaction
from tests.protocol import shard_side
from tests.records.batches import build_batch

AGAIN = "not_enough_replicas"


class Node:
    """As much of a `Broker` as Produce uses, with one partition and the real sequence checks."""

    def __init__(self, rig):
        pair = RingPair(create_ring(64 << 10), create_ring(64 << 10))
        rig.callback(pair.requests.close)
        rig.callback(pair.replies.close)
        self.refusals = Counter()
        self.spec = SimpleNamespace(rings=[pair], leader_acks=False)
        self.loop = rig.loop
        self.shards = ShardClient(rig.loop, [pair])
        self.coordinator = self
        self.leads = self.is_in_transaction = self.has_coordinator = True
        self.is_busy = lambda: False
        self.holds_replies = False
        self.replies = []
        self.requests = 0
        self.stored = []
        self._port = RingPort(rig.loop, pair.requests, pair.replies, self._receive)
        self._producers = ProducerTable({})
        self._rights = Authorizer(View(), secured=False).rights_of(b"")
        self.api = Api(0, "Produce", range(9), ProduceHandler(self).serve, pipelined=True)

    def change(self, **state):
        vars(self).update(state)
        self._on_change(None)

    def send(self, batch, **options):
        self.peer.send(frame(0, 8, encode(to_first_partition("t", batch, **options))))

    def produce(self, sequence, **options):
        batch = build_batch([b"v"], **in_transaction(7, 0, sequence))
        self.send(batch, transactional_id="teller", **options)

    def result(self):
        (result,) = results_of(entity_reader(ProduceResponse)(self.peer.receive()[1], 0)[0])
        return result

    def ask(self, sequence):
        self.produce(sequence)
        return self.result()

    def release(self, index=0):
        self._port.writer.send(*self.replies.pop(index))

    def on_change(self, callback):
        self._on_change = callback

    def rights(self, call):
        return self._rights

    def topic(self, name):
        return SimpleNamespace(id=1, internal=False)

    def shard_leading(self, partition):
        if not self.leads:
            raise NotLeader("")
        return 0

    async def ask_active(self, connection, request, seconds):
        if not self.has_coordinator:
            raise TimedOut("")
        self.is_in_transaction = True

    def _receive(self, client, header, request):
        self.requests += 1
        mode, batches, *_ = shard_side.decode_produce(request)
        is_busy = self.is_busy()
        results = [Busy("") if is_busy else self._append(read_header(b), mode) for _, b in batches]
        body = shard_side.encode_produce_reply(results, [0] * len(results))
        self.replies.append((envelope_prefix(client, header.reply(len(body))), body))
        if not self.holds_replies:
            self.release()

    def _append(self, header, mode):
        try:
            self._producers.check(header, mode.resumes)
        except Error as error:
            return error
        if not self.is_in_transaction:
            return NotEnrolled("")
        self._producers.record(header, len(self.stored), 0)
        self.stored.append(header.base_timestamp)
        return len(self.stored) - 1


@pytest.fixture
def rig():
    def apis(made):
        made.node = Node(made)
        return [made.node.api]

    with Rig(more_apis=apis) as made:
        made.node.peer = made.connect()
        yield made


@pytest.fixture
def node(rig):
    return rig.node


def numbered(number, kind):
    """A batch whose timestamp is its number."""
    producer = {} if kind == "plain" else in_transaction(7, 0, number)
    options = producer | {"transactional": kind == "transactional"}
    return build_batch([b"v"], timestamp=number, **options)


@pytest.mark.parametrize(("kind", "out"), [("plain", 1), ("transactional", 1), ("idempotent", 3)])
def test_only_a_sequence_outside_a_transaction_lets_requests_overlap(rig, node, kind, out):
    node.holds_replies = True
    for number in range(3):
        node.send(numbered(number, kind))
        rig.settle()
    rig.until(lambda: node.requests >= out)
    assert node.requests == out


@pytest.mark.parametrize("kind", ["plain", "idempotent"])
@pytest.mark.parametrize("seed", range(4))
def test_batches_keep_their_order_whichever_requests_are_refused_or_late(
    rig, node, kind, seed, monkeypatch
):
    monkeypatch.setattr(retries, "_PAUSE_SECONDS", 0)
    rng = Random(seed)
    node.is_busy, node.holds_replies = lambda: rng.random() < 0.3, True
    for number in range(60):
        node.send(numbered(number, kind))
        rig.loop.turn(0)
        while node.replies and rng.random() < 0.45:
            node.release(rng.randrange(len(node.replies)))
    node.holds_replies = False
    while node.replies:
        node.release(-1)
    assert [node.result() for _ in range(60)] == node.stored == list(range(60))


@pytest.mark.parametrize("lacks", [["leads"], ["is_in_transaction", "has_coordinator"]])
def test_a_retry_does_not_overtake_a_first_batch_that_the_listener_itself_refused(node, lacks):
    for _ in range(3):
        node.change(**dict.fromkeys(lacks, False))
        assert node.ask(0) in (AGAIN, "not_leader_or_follower")
        node.change(**dict.fromkeys(lacks, True))
        assert node.ask(1) == AGAIN
    assert [node.ask(0), node.ask(1)] == [0, 1]


def test_a_forgotten_producer_resumes_at_a_leader_that_must_enrol_it_again(node):
    node.is_in_transaction = False
    assert [node.ask(5), node.ask(6), node.ask(5), node.ask(6)] == [AGAIN, AGAIN, 0, 1]


@pytest.mark.parametrize("end", ["close", "timeout"])
def test_a_batch_that_its_client_may_have_aborted_is_kept_from_the_next_transaction(
    rig, node, end, monkeypatch
):
    monkeypatch.setattr(retries, "_PAUSE_SECONDS", 0)
    node.is_busy = lambda: True
    node.produce(0, timeout_ms=1 if end == "timeout" else 60_000)
    rig.until(lambda: node.requests)
    if end == "close":
        node.peer.socket.close()
        rig.until(lambda: not rig.listener.connections)
    else:
        assert node.result() == "request_timed_out"
    rig.settle()
    node.is_busy = lambda: False
    rig.settle()
    assert node.stored == []


def test_only_the_coordinator_says_that_a_batch_is_outside_its_transaction(node, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_FOR_SECONDS", -1)
    node.is_in_transaction = False
    assert node.ask(0) == AGAIN
