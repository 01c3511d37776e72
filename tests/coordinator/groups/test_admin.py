import pytest

from mq.protocol.errors import GroupInUse, InvalidConfig, UnknownGroup, UnknownTopic
from mq.protocol.groups import (
    DeleteGroup,
    GroupSummary,
    ListGroups,
    SeekGroup,
    SkipRecord,
    StuckRecord,
)
from tests.coordinator.groups.stage import Stage


def seeking(stage, offset, next_token=1234):
    return SeekGroup("billing", stage.describe().token, next_token, ((stage.partition(0), offset),))


def test_list_and_describe_show_members_owners_and_offsets():
    stage = Stage()
    first = stage.join(instance="a")
    first.commit({0: 5})
    first.yielding = False
    second = stage.join()
    assert stage.ask(ListGroups()) == (GroupSummary("billing", "native", 2, ("orders",)),)
    info = stage.describe()
    assert [(each.name, each.instance_id, each.topics) for each in info.members] == [
        (first.joining.name, "a", ("orders",)),
        (second.joining.name, None, ("orders",)),
    ]
    assert {each.owner for each in info.partitions} == {first.sender.member_id}
    assert [each.moving for each in info.partitions] == [False, False, True, True]
    assert stage.offsets() == {0: 5}
    with pytest.raises(UnknownGroup, match="Did you mean 'billing'"):
        stage.describe("biling")


def test_a_static_member_that_has_closed_is_to_be_waited_for_and_not_stopped():
    stage = Stage()
    member = stage.join(instance="a")
    with pytest.raises(GroupInUse, match="Stop them first"):
        stage.ask(DeleteGroup("billing", stage.describe().token))
    member.leave()
    with pytest.raises(GroupInUse, match="Try again after their session timeout"):
        stage.ask(DeleteGroup("billing", stage.describe().token))
    stage.wait(3.25)
    stage.ask(DeleteGroup("billing", stage.describe().token))


def test_seek_and_delete_name_the_members_that_are_in_the_way():
    stage = Stage()
    member = stage.join()
    for request in (seeking(stage, 3), DeleteGroup("billing", stage.describe().token)):
        with pytest.raises(GroupInUse, match=member.joining.name):
            stage.ask(request)


def test_a_seek_makes_a_group_and_its_repeat_undoes_nothing():
    stage = Stage()
    first = SeekGroup("billing", None, 10, ((stage.partition(0), 3),))
    stage.ask(first)
    stage.ask(first)
    member = stage.join()
    assert member.ownership(0).committed.offset == 3
    assert not any(ownership.added_later for ownership in member.ownerships.values())
    member.commit({0: 8})
    member.leave()
    with pytest.raises(GroupInUse, match="has been used"):
        stage.ask(first)
    assert stage.offsets() == {0: 8}
    with pytest.raises(UnknownTopic):
        stage.ask(SeekGroup("billing", stage.describe().token, 20, ((stage.partition(4), 0),)))


def test_a_deleted_group_leaves_nothing_and_a_late_delete_spares_its_successor():
    stage = Stage()
    member = stage.join()
    member.commit({0: 5})
    member.leave()
    delete = DeleteGroup("billing", stage.describe().token)
    stage.ask(delete)
    stage.ask(delete)
    stage.take_over()
    assert stage.ask(ListGroups()) == ()
    member = stage.join()
    assert member.ownership(0).committed is None
    member.leave()
    with pytest.raises(GroupInUse):
        stage.ask(delete)


def test_a_skip_moves_the_owner_on_and_voids_its_commits_in_flight():
    stage = Stage()
    member = stage.join()
    member.commit({0: 5}, metadata="attempt 3")
    in_flight, ownerships = member.committing({0: 5}), member.ownerships
    skip = SkipRecord("billing", stage.partition(0), 5)
    stage.ask(skip)
    assert member.ownership(0).committed.offset == 6
    assert [
        each.number
        for each in ownerships
        if ownerships[each].number != member.ownerships[each].number
    ] == [0]
    assert stage.ask(in_flight).refused == (stage.partition(0),)
    member.commit({0: 9})
    stage.ask(skip)
    assert stage.offsets() == {0: 9}


def test_only_the_committed_offset_or_the_stuck_record_can_be_skipped():
    stage = Stage()
    member = stage.join()
    member.commit({0: 5})
    with pytest.raises(InvalidConfig, match="is at offset 5 in orders/0"):
        stage.ask(SkipRecord("billing", stage.partition(0), 8))
    member.stuck = (StuckRecord(stage.partition(0), member.ownership(0).number, 8),)
    member.beat()
    assert stage.describe().partitions[0].stuck_at == 8
    stage.ask(SkipRecord("billing", stage.partition(0), 8))
    assert stage.offsets() == {0: 9}
    assert stage.describe().partitions[0].stuck_at is None
