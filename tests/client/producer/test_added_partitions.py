"""The producer's core against scripted shards, while its topic grows."""

import math

import pytest

import mq
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.append import PendingRecord
from mq.protocol.errors import StalePlacement, Unavailable
from mq.records import RecordCursor, encode_headers, partition_for
from tests.client.producer.test_sender import Producing
from tests.protocol import shard_side

STAYS, MOVES = (
    next(key for n in range(99) if partition_for(key := b"%d" % n, 2) == number)
    for number in (0, 1)
)


class Growing(Producing):
    def keyed(self, value, key, partition=None, headers=()):
        entry = PendingRecord(value, key, encode_headers(headers), partition, 77)
        return self.start(self.accumulator.send("t", entry)).result()

    def grow(self, leaders=(1, 2), epoch=1):
        self.set_topic(leaders, epoch=epoch)
        self.session.metadata.refresh()
        self.run(0.1)

    def refuse_as_grown(self, request, leaders=(1, 2), epoch=1):
        self.set_topic(leaders, epoch=epoch)
        self._requests.append(request)
        while self._requests and placed_for(self._requests[0])[0] < len(leaders):
            stale = self._requests.pop(0)
            stale.results(*[StalePlacement("grown")] * len(stale.batches))
            self.run(0.2)

    def by_node(self):
        return {request.node: request for request in self.take()}


def placed_for(request):
    return shard_side.decode_produce(request.body).placed_for


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_refused_records_are_placed_again_in_order_and_their_deliveries_follow(compression):
    script = Growing(ProducerSettings(linger=10, compression=compression))
    first = script.keyed(b"a", MOVES)
    request = script.expect()
    later = [
        script.keyed(b"b", STAYS),
        script.keyed(b"c" * 200, MOVES, headers=[("h", b"1"), ("h", None)]),
        script.keyed(b"pinned", MOVES, partition=0),
        script.keyed(b"keyless", None),
        script.keyed(None, MOVES),
    ]
    script.refuse_as_grown(request)
    requests = script.by_node()
    assert requests[1].values == [b"b", b"pinned", b"keyless"]
    assert requests[2].values == [b"a", b"c" * 200, None]
    assert placed_for(requests[1]) == [2]
    assert requests[1].numbers == [(0, 0)]
    moved = next(RecordCursor(requests[2].batches[1], "", 0, 0))
    assert (moved.key, moved.timestamp, moved.headers) == (MOVES, 77, [("h", b"1"), ("h", None)])
    flushed = script.start(script.accumulator.flush(math.inf))
    requests[1].results(10)
    assert not flushed.done
    requests[2].results(20, 21)
    assert flushed.done
    receipts = [delivery.result() for delivery in (first, *later)]
    places = [(receipt.partition, receipt.offset) for receipt in receipts]
    assert places == [(1, 20), (0, 10), (1, 21), (0, 11), (0, 12), (1, 22)]


@pytest.mark.parametrize("was_written", [True, False])
def test_nothing_moves_while_a_batch_is_in_doubt(was_written):
    script = Growing()
    doubtful = script.keyed(b"a", MOVES)
    script.expect()
    script.grow()
    retry = script.expect()
    script.keyed(b"b", MOVES)
    to_new = script.try_send(b"c", partition=1)
    script.run(1)
    assert (retry.values, placed_for(retry), script.take(), to_new.done) == ([b"a"], [1], [], False)
    retry.results(Unavailable("The leader waits for its followers."))
    script.expect().results(4 if was_written else StalePlacement("grown"))
    script.run(0.1)
    sent = [(request.node, value) for request in script.take() for value in request.values]
    assert sent == [(2, b"a"), (2, b"b"), (2, b"c")][was_written:]
    assert doubtful.done() == was_written


def test_a_failure_of_one_part_is_that_of_its_records_alone_and_the_buffer_is_freed():
    script = Growing(ProducerSettings(linger=10, buffer_bytes=1 << 20))
    script.keyed(b"first", STAYS)
    request = script.expect()
    stays, moves = script.keyed(b"a", STAYS), script.keyed(b"b", MOVES)
    called = []
    stays.add_done_callback(called.append)
    script.refuse_as_grown(request)
    requests = script.by_node()
    requests[1].results(0, 1)
    requests[2].results(mq.DiskFull("full"))
    assert called == [stays]
    assert stays.result().offset == 1
    assert isinstance(moves.exception(), mq.DiskFull)
    script.accumulator.failures.raise_any()
    assert script.try_send(bytes(1_000_000)).done


def test_a_part_is_split_again_by_the_next_growth():
    script = Growing(ProducerSettings(linger=10))
    script.send(b"first")
    request = script.expect()
    keys = [b"%d" % n for n in range(30)]
    deliveries = [script.keyed(key, key) for key in keys]
    pinned = script.keyed(b"pinned", MOVES, partition=0)
    script.refuse_as_grown(request, (1, 1))
    request = script.expect()
    script.refuse_as_grown(request, (1, 1, 1), epoch=2)
    request = script.expect()
    request.results(*[0] * len(request.batches))
    assert [each.result().partition for each in deliveries] == [partition_for(k, 3) for k in keys]
    assert pinned.result().partition == 0
