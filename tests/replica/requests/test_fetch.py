"""A shard remembers where each consumer stands."""

from functools import partial

import pytest

from mq.protocol.errors import Busy, InvalidRequest
from mq.protocol.fetch import Refused
from mq.protocol.limits import MAX_FETCHES_IN_FLIGHT
from mq.replica.requests.fetch import IDLE_SECONDS
from tests.replica.stage import Stage


@pytest.fixture
def stage():
    return Stage(nodes=1, min_isr=1)


@pytest.fixture
def fetch(stage):
    return partial(stage.fetch, 1, client=b"reader", session=3, wait_ms=1000)


def test_each_fetch_goes_on_where_the_last_ended(stage, fetch):
    values = [bytes([number]) * 5000 for number in range(3)]
    for value in values:
        stage.produce(1, value)
    assert [fetch(sequence=n, max_bytes=1).result for n in range(3)] == [[v] for v in values]


def test_fetches_in_flight_are_answered_in_order_and_repeat_nothing(stage, fetch):
    calls = [fetch(sequence=n) for n in range(3)]
    stage.produce(1, b"a")
    stage.produce(1, b"b")
    assert [call.result for call in calls] == [[b"a"], [b"b"], None]
    stage.wait(1)
    assert calls[2].result == []


@pytest.mark.parametrize("astray", [{"sequence": 2}, {"sequence": 1, "session": 4}])
def test_a_fetch_that_does_not_continue_the_session_is_turned_away(fetch, astray):
    fetch(wait_ms=0)
    assert isinstance(fetch(**astray).result, Busy)


def test_a_new_session_ends_the_fetches_of_the_last(stage, fetch):
    old = [fetch(sequence=n) for n in range(2)]
    new = fetch(session=4)
    stage.produce(1, b"a")
    assert [call.result for call in (*old, new)] == [[], [], [b"a"]]


def test_an_idle_session_is_forgotten(stage, fetch):
    fetch(wait_ms=0)
    stage.wait(IDLE_SECONDS - 1)
    assert fetch(sequence=1, wait_ms=0).result == []
    stage.wait(IDLE_SECONDS)
    assert isinstance(fetch(sequence=2).result, Busy)


def test_fetches_in_flight_are_bounded(fetch):
    *within, beyond = [fetch(sequence=n) for n in range(MAX_FETCHES_IN_FLIGHT + 1)]
    assert {call.result for call in within} == {None}
    assert isinstance(beyond.result, InvalidRequest)


def test_a_session_is_served_nothing_under_a_new_leader_epoch(stage, fetch):
    stage.produce(1, b"a")
    assert fetch().result == [b"a"]
    stage.elect(1)
    stage.produce(1, b"b")
    assert isinstance(fetch(sequence=1).result, Refused)
    assert fetch(sequence=2, wait_ms=0).result == []
