"""Asking the active coordinator, with the test as the other nodes."""

from types import SimpleNamespace

import msgspec
import pytest
import zmq

from mq.auth.authorizer import Authorizer
from mq.kafka.coordinator_client import MAX_PENDING_BYTES, MAX_PENDING_REQUESTS, CoordinatorClient
from mq.protocol import wire
from mq.protocol.control import AlterTopic, DeleteTopic, Done
from mq.protocol.errors import NotCoordinator, TimedOut
from mq.protocol.metadata import MetadataDelta, Node
from mq.protocol.view import View
from mq.transport.futures import gather, spawn
from mq.transport.sockets import Context
from tests.kafka.rig import Rig


class Stage:
    """The listener of node 1, with node 2 as the coordinator."""

    def __init__(self, rig, context):
        self.rig, self.view = rig, View()
        self.connection = SimpleNamespace(client=b"client", closed=False)
        self.routers = {number: context.socket(zmq.ROUTER) for number in (2, 3)}
        self.nodes = []
        for number, router in self.routers.items():
            address = f"127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"
            self.nodes.append(Node(number, 1, True, address, "", ()))
        authorizer = Authorizer(self.view, secured=False)
        self.coordinator = CoordinatorClient(rig.loop, 1, authorizer, None)
        self.elect(2)

    def elect(self, node_id):
        epoch = self.view.coordinator_epoch + 1
        self.view.apply(MetadataDelta("c", None, epoch, node_id, epoch, tuple(self.nodes)))
        self.coordinator.on_view_change()

    def ask(self, request, seconds=600):
        return spawn(gather([self.coordinator.ask_active(self.connection, request, seconds)]))

    def heard_by(self, node_id):
        router = self.routers[node_id]
        self.rig.until(lambda: router.poll(0))
        sender, header, body = router.recv_multipart()
        return SimpleNamespace(sender=sender, header=wire.decode_header(header), body=body)

    def answer(self, node_id, heard, error=None):
        body = msgspec.json.encode(Done())
        frames = heard.header.refusal(error) if error else (heard.header.reply(len(body)), body)
        self.routers[node_id].send_multipart([heard.sender, *frames])

    def result(self, asking):
        self.rig.until(lambda: asking.done)
        with pytest.raises(StopIteration) as end:
            next(asking.__await__())
        return end.value.value[0]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The local coordinator's endpoint is relative.
    context = Context()
    monkeypatch.setattr("mq.kafka.coordinator_client.Context", lambda: context)
    with Rig() as rig:
        rig.callback(context.destroy, linger=0)
        yield Stage(rig, context)


def test_a_request_is_asked_again_of_the_coordinator_that_takes_over(stage):
    asking = stage.ask(DeleteTopic(7))
    first = stage.heard_by(2)
    stage.elect(3)
    stage.answer(3, stage.heard_by(3), NotCoordinator("It is still loading."))
    last = stage.heard_by(3)
    assert last.body == first.body
    assert not asking.done
    stage.answer(3, last)
    assert stage.result(asking) == Done()


def test_a_takeover_ends_the_request_of_a_client_that_has_left(stage):
    asking = stage.ask(DeleteTopic(7))
    stage.connection.closed = True
    stage.elect(3)
    assert isinstance(stage.result(asking), TimedOut)


def test_a_silent_coordinator_is_given_up_on(stage):
    assert isinstance(stage.result(stage.ask(DeleteTopic(7), seconds=0.01)), TimedOut)


@pytest.mark.parametrize("large", [False, True])
def test_only_so_much_waits_for_the_coordinator_and_an_answer_makes_room(stage, large):
    size = 1 << 19
    request = AlterTopic(7, {"key": "x" * size}) if large else DeleteTopic(7)
    waiting = [
        stage.ask(request)
        for _ in range(MAX_PENDING_BYTES // size if large else MAX_PENDING_REQUESTS)
    ]
    assert not any(asking.done for asking in waiting)
    refused = stage.ask(request, seconds=0)
    assert refused.done
    assert "too many requests" in str(stage.result(refused))
    stage.answer(2, stage.heard_by(2))
    assert stage.result(waiting[0]) == Done()
    assert not stage.ask(request, seconds=0).done
