"""The listener's end of the rings, with the test as the shards."""

import pytest

from mq.kafka.shard_client import ShardClient
from mq.process.ring_port import MAX_MESSAGE_BYTES
from mq.process.supervision import RingPair
from mq.protocol.wire import HEADER_BYTES, Kind
from mq.ring import RingReader, create_ring
from tests.kafka.raw import frame
from tests.kafka.rig import ECHO, PIPELINED, Rig

RING_BYTES = 64 << 10
BODIES = [bytes([number]) * 20_000 for number in range(4)]
"""The ring takes all but the last."""


class FullRing:
    def __init__(self, rig):
        pair = RingPair(create_ring(RING_BYTES), create_ring(RING_BYTES))
        rig.callback(pair.requests.close)
        rig.callback(pair.replies.close)
        self._reader = RingReader(pair.requests, MAX_MESSAGE_BYTES)
        self._shards = ShardClient(rig.loop, [pair])
        self.peer = rig.connect()
        for number, body in enumerate(BODIES):
            self.peer.send(frame(PIPELINED, 0, body))
            rig.until(lambda number=number: len(rig.calls) > number)
            self.send(rig.calls[-1].connection, body)
            rig.calls[-1].no_reply()
        self.peer.send(frame(ECHO, 0, b"held", 9))
        rig.settle()
        assert not self.peer.has_reply()

    def send(self, connection, body):
        self._shards.send(connection, 0, Kind.PRODUCE, [body])

    def take(self):
        bodies = []
        while (message := self._reader.peek()) is not None:
            bodies.append(bytes(message[1 + message[0] + HEADER_BYTES :]))
            self._reader.release()
        return bodies


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


def test_a_full_ring_holds_only_those_who_use_it_and_loses_nothing(rig):
    ring = FullRing(rig)
    assert rig.connect().is_served()
    taken = ring.take()
    assert ring.peer.receive() == (9, b"held")
    assert taken + ring.take() == BODIES


def test_a_hold_ends_when_a_later_request_takes_the_backlog_along(rig):
    ring = FullRing(rig)
    taken = ring.take()
    ring.send(rig.calls[0].connection, b"later")
    assert taken + ring.take() == [*BODIES, b"later"]
    rig.settle()
    assert ring.peer.has_reply()
