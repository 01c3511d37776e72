import pytest
from msgspec.structs import replace

from mq.coordinator.groups import context
from mq.protocol import groups
from mq.protocol.errors import Fenced, InvalidConfig, PartitionsLost, Unavailable
from mq.protocol.groups import InstanceInUse, LeaveGroup, MemberIdentity, PatternMatches, Unchanged
from tests.coordinator.groups.stage import Member, Stage

ALL = {0, 1, 2, 3}


def test_a_join_moves_only_what_it_must_and_takes_no_waiting():
    stage = Stage()
    first = stage.join()
    ownerships, began = first.ownerships, stage.now
    second = stage.join()
    assert stage.now - began < 0.05
    assert (len(first.numbers), first.numbers | second.numbers) == (2, ALL)
    assert first.history == [ALL, first.numbers]
    assert all(
        ownerships[partition] == ownership for partition, ownership in first.ownerships.items()
    )


def test_a_partition_goes_to_its_new_owner_only_once_the_old_one_lets_go():
    stage = Stage()
    first = stage.join()
    last_commit = first.committing({3: 7})
    first.yielding = False
    second = stage.join()
    stage.wait(5)
    assert (second.numbers, second.assignment.awaited) == (set(), 2)
    assert stage.ask(last_commit).refused == ()
    first.yielding = True
    stage.run()
    assert (second.numbers, second.assignment.awaited) == ({2, 3}, 0)
    assert second.ownership(3).committed.offset == 7
    assert not second.ownership(3).abandoned


def test_a_revocation_stands_when_its_next_owner_leaves():
    stage = Stage()
    first = stage.join()
    old = first.ownership(3).number
    first.yielding = False
    stage.join().leave()
    assert (first.numbers, first.assignment.awaited) == ({0, 1}, 2)
    first.yielding = True
    stage.run()
    assert first.numbers == ALL
    assert first.ownership(3).number != old


def test_a_late_heartbeat_releases_nothing_and_leaves_the_open_poll_alone():
    stage = Stage()
    first = stage.join()
    late = first.heartbeat()
    first.yielding = False
    second = stage.join()
    poll = first.poll
    assert stage.ask(late) == Unchanged()
    assert (first.poll, second.numbers) == (poll, set())


def test_the_partitions_of_a_member_that_leaves_flow_again_at_once():
    stage = Stage()
    first, second = stage.join(), stage.join()
    began = stage.now
    second.leave()
    assert first.numbers == ALL
    assert stage.now - began < 0.05
    assert not any(ownership.abandoned for ownership in first.ownerships.values())


def test_groups_and_subscriptions_are_independent():
    stage = Stage(orders=4, refunds=2)
    both, refunds = stage.join("orders", "refunds"), stage.join("refunds")
    assert set(both.assignment.topic_names.values()) == {"orders"}
    assert refunds.numbers == {0, 1}
    assert stage.join(group="audit").numbers == ALL


def test_a_silent_member_expires_and_is_told_why():
    stage = Stage()
    first, second = stage.join(), stage.join()
    second.alive = False
    stage.wait(2.75)
    assert len(first.numbers) == 2
    stage.wait(0.5)
    assert {number for number in ALL if first.ownership(number).abandoned} == second.numbers
    stage.take_over()
    with pytest.raises(PartitionsLost, match="session_timeout"):
        stage.ask(second.heartbeat())


def test_a_member_that_never_lets_go_is_removed():
    stage = Stage()
    first = stage.join(max_poll=2)
    first.yielding = False
    second = stage.join()
    stage.wait(4.75)
    assert first.error is None
    stage.wait(0.5)
    assert "did not give up a partition" in str(first.error)
    assert second.numbers == ALL


def test_a_stalled_member_is_removed_even_if_static():
    stage = Stage()
    first, second = stage.join(instance="a"), stage.join()
    first.leave("stalled")
    assert all(second.ownership(number).abandoned for number in first.numbers)
    with pytest.raises(PartitionsLost, match="max_poll_interval"):
        first.commit({min(first.numbers): 1})


def test_a_repeated_join_changes_nothing_and_a_late_one_is_refused():
    stage = Stage()
    member = stage.join()
    assert stage.ask(member.joining) == member.assignment
    member.leave()
    member.leave()
    with pytest.raises(PartitionsLost, match="has left"):
        stage.ask(member.joining)
    overtaken = Member(stage, ("orders",))
    overtaken.leave()
    with pytest.raises(PartitionsLost):
        overtaken.join()
    assert stage.describe().members == ()


@pytest.mark.parametrize("closes", [True, False])
def test_a_static_member_restarts_and_nothing_moves(closes):
    stage = Stage()
    former, other = stage.join(instance="a"), stage.join(instance="b")
    history = list(other.history)
    former.leave() if closes else setattr(former, "alive", False)
    stage.wait(2)
    restarted = stage.join(instance="a")
    stage.wait(5)
    assert restarted.history == [former.numbers]
    assert {ownership.abandoned for ownership in restarted.ownerships.values()} == {not closes}
    assert other.history == history


def test_the_former_process_of_a_static_member_is_fenced():
    stage = Stage()
    former = stage.join(instance="a")
    restarted = stage.join(instance="a")
    assert isinstance(former.error, Fenced)
    for request in (former.committing({0: 1}), former.joining):
        with pytest.raises(Fenced, match=restarted.joining.name):
            stage.ask(request)
    stage.ask(LeaveGroup(former.sender))
    assert restarted.commit({0: 1}).refused == ()


@pytest.mark.parametrize("ends_by", ["leaving", "expiry", "expiry at the next coordinator"])
def test_a_successor_waits_until_its_predecessor_can_hand_out_no_more(ends_by):
    stage = Stage()
    former, other = stage.join(instance="a"), stage.join(instance="b")
    history, in_use = list(other.history), InstanceInUse(former.sender.member_id)
    stage.ask(former.committing({}))
    taking = replace(Member(stage, ("orders",), instance="a").joining, replaces=in_use.member_id)
    assert stage.ask(taking) == in_use
    assert isinstance(former.error, Fenced)
    if ends_by == "expiry at the next coordinator":
        stage.wait(2)
        stage.take_over()
    stage.wait(2.75)
    with pytest.raises(Fenced):
        stage.ask(former.heartbeat())
    assert stage.ask(taking) == in_use
    former.leave() if ends_by == "leaving" else stage.wait(0.75)
    ownerships = stage.ask(taking).ownerships
    assert {(each.partition, each.abandoned) for each in ownerships} == {
        (partition, True) for partition in former.ownerships
    }
    assert all(numbers == history[-1] for numbers in other.history[len(history) :])


def test_a_member_takes_on_the_topics_that_its_pattern_comes_to_match():
    stage = Stage(orders=1)
    member, late = Member(stage, ()), Member(stage, ("refunds", "returns"))
    for each in member, late:
        each.joining = replace(each.joining, pattern="re.*")
    member.join()
    stage.set_topic("refunds", 1)
    stale = member.heartbeat(matches=PatternMatches("re.*", ()), wait_ms=0)
    stage.ask(member.heartbeat(matches=PatternMatches("re.*", ("refunds",)), wait_ms=0))
    stage.ask(stale)
    stage.set_topic("returns", 1)
    late.join()
    stage.wait(0.25)
    assert member.ownerships[stage.partition(0, "refunds")].added_later
    assert late.ownerships[stage.partition(0, "returns")].added_later


def test_the_late_join_of_a_dead_process_does_not_fence_its_successor():
    stage = Stage()
    dead = Member(stage, ("orders",), instance="a")
    living = stage.join(instance="a")
    assert stage.ask(dead.joining) == InstanceInUse(living.sender.member_id)
    assert living.error is None


def test_a_static_member_that_stays_away_loses_its_partitions_without_abandoning_them():
    stage = Stage()
    stage.join(instance="a").leave()
    other = stage.join()
    assert len(other.numbers) == 2
    stage.wait(3.25)
    assert other.numbers == ALL
    assert not any(ownership.abandoned for ownership in other.ownerships.values())


def test_partitions_and_topics_that_come_later_are_assigned_and_marked():
    stage = Stage(orders=1)
    member = stage.join("orders", "refunds")
    stage.set_topic("orders", 2)
    stage.set_topic("refunds", 1)
    stage.take_over()
    assert {each: ownership.added_later for each, ownership in member.ownerships.items()} == {
        stage.partition(0): False,
        stage.partition(1): True,
        stage.partition(0, "refunds"): True,
    }


def test_a_deleted_topic_takes_its_offsets_with_it():
    stage = Stage()
    member, idle = stage.join(), stage.join(group="idle")
    idle.commit({0: 5})
    idle.leave()
    late, topic_id = member.committing({0: 9}), stage.topics["orders"].id
    stage.delete_topic("orders")
    assert member.numbers == set()
    assert stage.ask(late).refused == ((topic_id, 0),)
    assert not [
        key
        for key, value in dict(stage.offsets_records()).items()
        if value and b",%d" % topic_id in key
    ]
    stage.set_topic("orders", 2)
    assert [ownership.committed for ownership in member.ownerships.values()] == [None, None]


def test_nobody_expires_while_the_coordinator_is_paused():
    stage = Stage()
    member = stage.join()
    stage.now += 60
    stage.wait(1)
    assert member.error is None


def test_nobody_expires_while_the_state_log_is_stalled():
    stage = Stage()
    member = stage.join()
    member.alive, stage.writes_allowed = False, 0
    with pytest.raises(Unavailable, match="__offsets"):
        member.commit({0: 1})
    stage.wait(10)
    stage.writes_allowed = None
    stage.wait(1.25)
    assert member.commit({0: 2}).refused == ()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sender": MemberIdentity("", "m")}, "group name"),
        ({"sender": MemberIdentity("a\x1b[2J", "m")}, "group name"),
        ({"sender": MemberIdentity("g", "m", "x" * 250)}, "instance name"),
        ({"name": "two\nlines"}, "member name"),
        ({"topics": ()}, "1 to 1,000 topics"),
        ({"topics": ("a",) * 1001}, "1 to 1,000 topics"),
        ({"topics": ("no/slash",)}, "topic name"),
        ({"session_timeout_ms": 999}, "session_timeout"),
        ({"max_poll_interval_ms": 1 << 70}, "max_poll_interval"),
    ],
)
def test_a_bad_join_is_refused_by_name(changes, complaint):
    stage = Stage()
    with pytest.raises(InvalidConfig, match=complaint):
        stage.ask(replace(Member(stage, ("orders",)).joining, **changes))


@pytest.mark.parametrize("limit", ["MAX_GROUP_MEMBERS", "MAX_MEMBERS", "MAX_GROUP_SUBSCRIPTIONS"])
def test_a_full_group_takes_no_more_members_but_lets_static_ones_restart(limit, monkeypatch):
    monkeypatch.setattr(groups if "SUBSCRIPTIONS" in limit else context, limit, 1)
    stage = Stage()
    stage.join(instance="a")
    with pytest.raises(InvalidConfig, match="limit of 1 "):
        stage.join()
    assert stage.join(instance="a").numbers == ALL


@pytest.mark.parametrize(("limit", "value"), [("MAX_GROUPS", 1), ("MAX_OFFSETS", 7)])
def test_groups_and_offsets_are_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(f"mq.coordinator.groups.limits.{limit}", value)
    stage = Stage()
    stage.join()
    stage.join()
    with pytest.raises(InvalidConfig, match=f"limit of {value} "):
        stage.join(group="another")
