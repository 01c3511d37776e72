"""Batches between a connection and a shard whose answers the test times and spoils."""

from collections import Counter
from types import SimpleNamespace

import pytest
from kio.schema.produce.v8 import ProduceResponse
from kio.serial import entity_reader

from mq.kafka.call import ApiCall
from mq.kafka.produce import shard_queue
from mq.kafka.produce.handler import ProduceHandler
from mq.log.producer_state import ProducerTable
from mq.protocol import produce
from mq.protocol.errors import Busy, Error, NotEnrolled, NotLeader, TimedOut
from mq.records import read_header
from tests.kafka.producing import results_of, to_first_partition
from tests.kafka.raw import encode
from tests.log.rig import in_transaction
from tests.records.batches import build_batch

AGAIN = "not_enough_replicas"


class Connection:
    closed = False
    accepted_at = 0.0

    def keep_body(self):
        return lambda: None

    def on_close(self, callback):
        pass

    def replied(self, call):
        pass


class Node:
    """As much of a `Broker` as Produce uses, with one partition and the real sequence checks."""

    def __init__(self):
        self.refusals = Counter()
        self.spec = SimpleNamespace(rings=[None])
        self.loop = self.shards = self.coordinator = self
        self.connection = Connection()
        self.leads = self.is_in_transaction = self.has_coordinator = True
        self.is_busy = False
        self.stored = []
        self._producers = ProducerTable({})
        self._steps = []
        self._serve = ProduceHandler(self).serve

    def produce(self, sequence):
        batch = build_batch([b"v"], **in_transaction(7, 0, sequence))
        body = bytearray(encode(to_first_partition("t", batch, transactional_id="teller")))
        call = ApiCall(self.connection, 8, 1, b"", memoryview(body), flexible_reply=False)
        self._serve(call)
        self.run()
        return call

    def ask(self, sequence):
        return result_of(self.produce(sequence))

    def run(self):
        for _ in range(10):
            steps, self._steps = self._steps, []
            for step in steps:
                step()

    def soon(self, step):
        self._steps.append(step)

    def after(self, seconds, step):
        self.soon(step)

    def rights(self, call):
        return SimpleNamespace(limited=False)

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

    def send(self, connection, shard, kind, parts, on_reply):
        mode, batches, *_ = produce.decode_request(memoryview(b"".join(parts)))
        results = [self._append(read_header(batch), mode) for _, batch in batches]
        self.soon(lambda: on_reply(memoryview(produce.encode_reply(results, [0] * len(results)))))

    def _append(self, header, mode):
        if self.is_busy:
            return Busy("")
        try:
            self._producers.check(header, mode.resumes)
        except Error as error:
            return error
        if not self.is_in_transaction:
            return NotEnrolled("")
        self._producers.record(header, len(self.stored), 0)
        self.stored.append(header.base_sequence)
        return len(self.stored) - 1


def result_of(call):
    (result,) = results_of(entity_reader(ProduceResponse)(b"".join(call.parts[1:]), 0)[0])
    return result


@pytest.fixture
def node():
    return Node()


@pytest.mark.parametrize("lacks", [["leads"], ["is_in_transaction", "has_coordinator"]])
def test_a_retry_does_not_overtake_a_first_batch_that_the_listener_itself_refused(node, lacks):
    for _ in range(3):
        vars(node).update(dict.fromkeys(lacks, False))
        assert node.ask(0) in (AGAIN, "not_leader_or_follower")
        vars(node).update(dict.fromkeys(lacks, True))
        assert node.ask(1) == AGAIN
    assert [node.ask(0), node.ask(1)] == [0, 1]


def test_a_forgotten_producer_resumes_at_a_leader_that_must_enrol_it_again(node):
    node.is_in_transaction = False
    assert [node.ask(5), node.ask(6), node.ask(5), node.ask(6)] == [AGAIN, AGAIN, 0, 1]


@pytest.mark.parametrize("end", ["close", "timeout"])
def test_a_batch_that_its_client_may_have_aborted_is_kept_from_the_next_transaction(node, end):
    node.is_busy = True
    call = node.produce(0)
    if end == "close":
        node.connection.closed = True
    else:
        call.no_reply()
    node.is_busy = False
    node.run()
    assert node.stored == []


def test_only_the_coordinator_says_that_a_batch_is_outside_its_transaction(node, monkeypatch):
    monkeypatch.setattr(shard_queue, "RETRY_FOR_SECONDS", -1)
    node.is_in_transaction = False
    assert node.ask(0) == AGAIN
