"""What a change does when the coordinator's answer is lost, against its real logic."""

from functools import partial
from types import SimpleNamespace

import pytest
from kio.schema.create_topics.v4.request import CreateTopicsRequest
from kio.schema.create_topics.v4.response import CreateTopicsResponse
from kio.schema.errors import ErrorCode
from kio.serial import entity_reader

from mq.auth.authorizer import Authorizer
from mq.kafka.admin import topics
from mq.kafka.apis import kio_api
from mq.kafka.pacing import Pacer
from mq.protocol.errors import Unavailable
from tests.coordinator.rig import Rig
from tests.kafka.admin.test_admin import TIMEOUT, new
from tests.kafka.raw import encode


def create(rig, lost_answers):
    async def ask_active(connection, request, seconds):
        reply = rig.ask(request)
        if next(lost_answers, False):
            raise Unavailable("The coordinator has lost its store.")
        return reply

    async def sleep(seconds):
        pass

    broker = SimpleNamespace(
        rights=lambda call: Authorizer(rig.view, secured=False).rights_of(b""),
        coordinator=SimpleNamespace(ask_active=ask_active),
        loop=SimpleNamespace(sleep=sleep),
    )
    replies = []
    body = memoryview(encode(CreateTopicsRequest(topics=(new("orders"),), timeout=TIMEOUT)))
    connection = SimpleNamespace(closed=False, fail=pytest.fail)
    call = SimpleNamespace(version=4, body=body, connection=connection, reply=replies.append)
    call.pacer = Pacer(connection)
    kio_api("CreateTopics", 2, 4, partial(topics.create, broker)).serve(call)
    response, _ = entity_reader(CreateTopicsResponse)(replies[0], 0)
    return response.topics[0].error_code


def test_a_retry_inside_the_listener_does_not_find_its_own_topic_in_the_way():
    rig = Rig()
    assert create(rig, lost_answers=iter([True, True])) is ErrorCode.none
    assert create(rig, lost_answers=iter([True])) is ErrorCode.topic_already_exists
