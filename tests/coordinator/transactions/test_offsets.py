"""Offsets in a transaction: fenced by ownerships, and one with the decision whatever crashes."""

import pytest

from mq.protocol.errors import Busy
from mq.protocol.groups import DeleteGroup, SeekGroup, SkipRecord
from tests.coordinator.groups.stage import Member
from tests.coordinator.transactions.stage import Stage


@pytest.fixture
def stage():
    return Stage()


def test_offsets_move_with_a_commit_alone(stage):
    member, producer = stage.join(), stage.producer()
    producer.send(b"aborted")
    assert (producer.end(False, member, {0: 3}), stage.offsets()) == ("aborted", {})
    producer.send(b"committed")
    assert (producer.end(True, member, {0: 5}), stage.offsets()) == ("committed", {0: 5})
    assert (producer.end(True, member, {1: 7}), stage.offsets()) == ("committed", {0: 5, 1: 7})


@pytest.mark.parametrize("loss", ["expiry", "rebalance", "skip", "replacement"])
def test_a_former_owner_cannot_commit(stage, loss):
    member, producer = stage.join(instance="a"), stage.producer()
    member.commit({0: 1, 1: 1})
    producer.send(b"repeat")
    request = producer.ending(True, member, {0: 5, 1: 5})
    if loss == "expiry":
        member.alive = False
        stage.wait(4)
    elif loss == "skip":
        stage.ask(SkipRecord("billing", stage.partition(0), 1))
    else:
        stage.join(instance="a" if loss == "replacement" else "b")
    assert stage.ask(request).outcome == "aborted"
    assert (stage.results(), 5 in stage.offsets().values()) == ([], False)


def test_a_member_commits_for_a_partition_that_it_has_yet_to_give_up(stage):
    member, producer = stage.join(), stage.producer()
    request, member.yielding = producer.ending(True, member, {0: 5, 1: 5}), False
    successor = stage.join()
    assert stage.ask(request).outcome == "committed"
    member.yielding = True
    stage.wait(0.5)
    assert [ownership.committed.offset for ownership in successor.ownerships.values()] == [5]


def test_a_new_owner_waits_for_pending_offsets(stage):
    member, producer = stage.join(), stage.producer()
    producer.send(b"result")
    stage.unreachable = {"__transactions"}
    stage.submit(producer.ending(True, member, {0: 5}))
    member.leave()
    joining = stage.submit(Member(stage, ("orders",)).joining)
    assert joining.result is None
    stage.unreachable = set()
    stage.wait(1.5)
    assert isinstance(joining.result, Busy)
    assert stage.ask(joining.request).ownerships[0].committed.offset == 5


def test_nothing_else_moves_pending_offsets(stage):
    member, producer, other = stage.join(), stage.producer(), stage.producer("other")
    stage.ask(producer.ending(True, member, {0: 5}))
    stage.unreachable = {"__transactions"}
    with pytest.raises(Busy):
        member.commit({0: 6})
    assert member.commit({1: 6}).refused == ()
    member.leave()
    token, partition = stage.describe().token, stage.partition(0)
    for request in (
        SkipRecord("billing", partition, 5),
        SeekGroup("billing", token, 2, ((partition, 0),)),
        DeleteGroup("billing", token),
    ):
        with pytest.raises(Busy):
            stage.ask(request)
    stage.unreachable = set()
    stage.wait(1.5)
    stage.ask(SeekGroup("billing", token, 2, ((partition, 0),)))
    stage.take_over()
    assert (other.end(), stage.offsets()) == ("committed", {0: 0, 1: 6})


def test_two_producers_of_one_consumer_take_turns(stage):
    member, first, second = stage.join(), stage.producer(), stage.producer("other")
    first.end(True, member, {0: 5})
    with pytest.raises(Busy):
        second.end(True, member, {0: 6})
    stage.wait(0.5)
    assert (second.end(True, member, {0: 6}), stage.offsets()) == ("committed", {0: 6})


def test_a_partition_that_cannot_take_its_marker_does_not_hold_up_the_group(stage):
    member, producer = stage.join(), stage.producer()
    producer.send(b"result")
    stage.unreachable = {"results"}
    producer.end(True, member, {0: 5})
    member.leave()
    assert stage.join().ownership(0).committed.offset == 5


def test_a_new_coordinator_assigns_nothing_until_it_knows_what_is_pending(stage):
    member, producer = stage.join(), stage.producer()
    stage.unreachable = {"__offsets"}
    stage.submit(producer.ending(True, member, {0: 5}))
    stage.term, stage.unreachable = None, {"__transactions"}
    stage.take_over()
    member.leave()
    joining = stage.submit(Member(stage, ("orders",)).joining)
    assert joining.result is None
    stage.unreachable = set()
    stage.wait(1.5)
    assert stage.ask(joining.request).ownerships[0].committed.offset == 5


@pytest.mark.parametrize("writes", range(5))
def test_results_and_offsets_stay_together_wherever_the_coordinator_dies(stage, writes):
    member, producer = stage.join(), stage.producer()
    producer.send(b"result")
    stage.writes_allowed = writes
    stage.submit(producer.ending(True, member, {0: 5, 1: 6}))
    stage.wait(0.25)
    stage.take_over()
    stage.producer()
    expected = ([b"result"], {0: 5, 1: 6}) if writes else ([], {})
    assert (stage.results(), stage.offsets()) == expected
