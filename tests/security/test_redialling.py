"""ZeroMQ gives up on an address that has refused a handshake. Nodes must not."""

import socket
from contextlib import closing

import pytest
import zmq

from mq.coordinator.effects import RouterRequest
from mq.coordinator.router_connections import RouterConnections
from mq.node.coordinator_connections import CoordinatorConnections
from mq.protocol.control import Done
from mq.protocol.wire import ROUTER, Header, Kind
from mq.replica.effects import Disconnect, SendPeerRequest
from mq.replica.host import TICK_SECONDS
from mq.shard.peers import Peers
from mq.transport import sockets
from mq.transport.curve import CurveAuthenticator
from mq.transport.keys import Key
from mq.transport.loop import Loop
from mq.transport.zmq_port import ZmqPort
from tests.replica.stage import Stage
from tests.waiting import eventually

KEY = Key.generate()


class Grudging:
    """A port that turns down the first handshake, and accepts the later ones."""

    def __init__(self, loop, context):
        self.handshakes = 0
        self.heard = []
        listening = sockets.router(context, send_queue=8, receive_queue=8)
        as_a_strangers = Key("nobody", "nobody", KEY.secret)
        CurveAuthenticator(loop, listening, as_a_strangers, "test", self._admits).open()
        self.address = f"127.0.0.1:{listening.bind_to_random_port('tcp://127.0.0.1')}"
        self._loop = loop
        ZmqPort(loop, listening, self.heard.append)

    def await_message(self, send):
        def is_heard():
            send()
            self._loop.turn(0)
            return self.heard

        eventually(is_heard)
        assert self.handshakes > 1

    def _admits(self, key):
        self.handshakes += 1
        return self.handshakes > 1


@pytest.fixture
def context():
    made = zmq.Context()
    yield made
    made.destroy(linger=0)


@pytest.fixture(autouse=True)
def _prompt_redials(monkeypatch):
    monkeypatch.setattr(sockets, "REDIAL_SECONDS", 0.3)


def test_a_node_redials_a_coordinator_that_refused_it(context):
    port = Grudging(loop := Loop(), context)
    with closing(CoordinatorConnections(loop, KEY, on_notice=print)) as links:
        port.await_message(lambda: links.send(port.address, Done()))


def test_a_coordinator_redials_a_router_that_refused_it(context):
    port = Grudging(loop := Loop(), context)
    routers = RouterConnections(loop, context, KEY, on_reply=print)
    ask = RouterRequest(port.address, Header(Kind.CONTROL, 1, ROUTER, 0), b"")
    port.await_message(lambda: routers.send(ask))


def test_a_follower_redials_a_leader_that_refused_it(context, monkeypatch):
    port, stage = Grudging(loop := Loop(), context), Stage(nodes=2)
    follower, own_context = stage[2].host, zmq.Context()
    monkeypatch.setattr("mq.shard.peers.Context", lambda: own_context)
    peers = Peers(loop, socket.create_server(("127.0.0.1", 0)).detach(), follower, KEY)

    def tick():
        stage.now += TICK_SECONDS
        follower.tick()
        for effect in follower.end_turn():
            if isinstance(effect, SendPeerRequest):
                peers.send_request(effect.peer, port.address, effect.message)
            elif isinstance(effect, Disconnect):
                peers.disconnect(effect.peer)

    try:
        port.await_message(tick)
    finally:
        own_context.destroy(linger=0)
