import pytest

from mq.protocol.errors import MessageTooLarge
from mq.protocol.groups import MAX_METADATA_BYTES, CommittedOffset
from tests.coordinator.groups.stage import Stage


def test_the_next_owner_gets_offset_leader_epoch_and_metadata():
    stage = Stage()
    first = stage.join()
    first.commit({0: 5}, leader_epoch=3, metadata="attempt 2 ✓")
    first.leave()
    stage.take_over()
    assert stage.join().ownership(0).committed == CommittedOffset(5, 3, "attempt 2 ✓")


def test_a_commit_from_a_former_owner_is_refused():
    stage = Stage()
    first = stage.join()
    late = first.committing({0: 1, 3: 1})
    stage.join().commit({3: 9})
    assert stage.ask(late).refused == (stage.partition(3),)
    assert stage.offsets() == {0: 1, 3: 9}


def test_a_commit_from_an_earlier_spell_of_the_same_owner_is_refused():
    stage = Stage()
    first = stage.join()
    late = first.committing({3: 1})
    second = stage.join()
    second.commit({3: 9})
    second.leave()
    assert 3 in first.numbers
    assert stage.ask(late).refused == (stage.partition(3),)


def test_an_older_commit_does_not_undo_a_newer_one_even_at_another_coordinator():
    stage = Stage()
    member = stage.join()
    older = member.committing({0: 9, 1: 9})
    member.commit({0: 2})
    stage.take_over()
    assert stage.ask(older).refused == ()
    assert stage.offsets() == {0: 2, 1: 9}


def test_a_partition_stays_abandoned_until_a_commit_says_recovered():
    stage = Stage()
    stage.join().alive = False
    stage.wait(3.25)
    second = stage.join()
    second.commit({0: 1})
    second.commit({1: 1}, recovered=True)
    second.leave()
    stage.take_over()
    third = stage.join()
    assert [third.ownership(number).abandoned for number in range(4)] == [True, False, True, True]


@pytest.mark.parametrize(("scope", "whose"), [("GROUP", "billing"), ("CLUSTER", "all groups")])
def test_metadata_is_bounded_for_an_offset_a_group_and_all_groups(monkeypatch, scope, whose):
    monkeypatch.setattr(f"mq.coordinator.groups.limits.MAX_{scope}_METADATA_BYTES", 8192)
    stage = Stage()
    member = stage.join()
    with pytest.raises(MessageTooLarge, match="4,098 bytes"):
        member.commit({0: 1}, metadata="é" * 2049)
    for offset in (1, 2):
        member.commit({0: offset, 1: offset}, metadata="x" * MAX_METADATA_BYTES)
    with pytest.raises(MessageTooLarge, match=whose):
        member.commit({2: 1}, metadata="x")
    assert stage.offsets() == {0: 2, 1: 2}
