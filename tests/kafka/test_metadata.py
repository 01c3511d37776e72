"""Which nodes Metadata lists as brokers while the coordinator changes."""

from types import SimpleNamespace

import pytest
from kio.schema.metadata.v8 import MetadataRequest, MetadataResponse
from kio.serial import entity_reader

from mq.kafka.decoding import blanks
from mq.kafka.metadata import MetadataHandler
from mq.kafka.pacing import Pacer
from mq.protocol.metadata import MetadataDelta, Node
from mq.protocol.view import View
from mq.transport.futures import spawn


class Listener:
    """Node 1 of three, with node 2 as the coordinator at first."""

    node_id = 1

    def __init__(self):
        self.view, self.now = View(), 0.0
        self._handler = MetadataHandler(self)

    def on_change(self, callback):
        self._on_change = callback

    def rights(self, call):
        return None

    def update(self, coordinator, dead=()):
        nodes = tuple(
            Node(n, 1, n not in dead, f"node{n}:7650", "", (), kafka_address=f"node{n}:9092")
            for n in (1, 2, 3)
        )
        change = MetadataDelta("c", None, self.view.revision + 1, coordinator, coordinator, nodes)
        self.view.apply(change)
        self._on_change(change)

    def brokers_and_controller(self):
        parts = []
        call = SimpleNamespace(version=8, pacer=Pacer(None), reply=lambda *sent: parts.extend(sent))
        spawn(
            self._handler.serve(call, MetadataRequest(**blanks(MetadataRequest) | {"topics": ()}))
        )
        response, _ = entity_reader(MetadataResponse)(b"".join(parts), 0)
        return sorted(each.node_id for each in response.brokers), response.controller_id


@pytest.fixture
def listener(monkeypatch):
    made = Listener()
    monkeypatch.setattr("mq.kafka.metadata.time", SimpleNamespace(monotonic=lambda: made.now))
    made.update(coordinator=2)
    assert made.brokers_and_controller() == ([1, 2, 3], 2)
    return made


def test_a_coordinator_that_is_stopping_stays_a_broker_until_well_after_the_takeover(listener):
    """librdkafka looks for the new coordinator only while the old one is listed."""
    listener.update(coordinator=2, dead=[2])
    listener.now += 60
    assert listener.brokers_and_controller() == ([1, 2, 3], 1)
    listener.update(coordinator=3, dead=[2])
    listener.now += 9
    assert listener.brokers_and_controller() == ([1, 2, 3], 3)
    listener.now += 2
    assert listener.brokers_and_controller() == ([1, 3], 3)


def test_any_other_node_leaves_the_list_as_soon_as_it_is_dead(listener):
    listener.update(coordinator=2, dead=[3])
    assert listener.brokers_and_controller() == ([1, 2], 2)
