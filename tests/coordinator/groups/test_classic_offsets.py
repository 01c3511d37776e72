"""The offsets of Kafka's classic groups, and what those groups share with native ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.coordinator.groups import consumer_protocol
from mq.protocol.classic_groups import (
    ClassicMemberIdentity,
    CommitClassic,
    DeleteOffsets,
    FetchOffsets,
)
from mq.protocol.errors import (
    GroupInUse,
    MessageTooLarge,
    NotCoordinator,
    PartitionsLost,
    ProtocolMismatch,
)
from mq.protocol.groups import (
    CommittedOffset,
    DeleteGroup,
    GroupSummary,
    ListGroups,
    SeekGroup,
    SkipRecord,
)
from tests.coordinator.groups.classic_clients import Client, assignment, settled, subscription
from tests.coordinator.groups.stage import Stage


def fetched(stage, group="billing"):
    return {each.number: at for each, at in stage.ask(FetchOffsets(group)).offsets}


def commit_from_outside(stage, bookmark):
    return stage.ask(
        CommitClassic(ClassicMemberIdentity("billing"), ((stage.partition(0), bookmark),))
    )


def test_a_commit_keeps_its_leader_epoch_and_metadata_through_a_takeover():
    stage = Stage()
    (client,) = settled(stage)
    client.commit({2: 9}, leader_epoch=3, metadata="é")
    stage.take_over()
    assert fetched(stage) == {2: CommittedOffset(9, 3, "é")}
    assert fetched(stage, "unknown") == {}
    with pytest.raises(MessageTooLarge):
        client.commit({2: 10}, metadata="é" * 2049)


def test_an_offset_is_not_shown_before_it_is_durable():
    stage = Stage()
    (client,) = settled(stage)
    stage.writes_allowed = 0
    calls = [stage.submit(client.committing({0: 5})), stage.submit(FetchOffsets("billing"))]
    stage.wait(1)
    assert [call.result for call in calls] == [None, None]


def test_a_deposed_coordinator_shows_no_stale_offset_even_if_it_trusts_its_lease():
    stage = Stage()
    commit_from_outside(stage, CommittedOffset(1))
    old = stage.term
    stage.take_over(old_one_lives=True)
    commit_from_outside(stage, CommittedOffset(2))
    with pytest.raises(NotCoordinator):
        stage.ask(FetchOffsets("billing"), old)


def test_a_commit_without_membership_needs_a_group_without_members():
    stage = Stage()
    commit_from_outside(stage, CommittedOffset(4))
    for start in (lambda: settled(stage)[0], stage.join):
        member = start()
        with pytest.raises(PartitionsLost, match="has members"):
            commit_from_outside(stage, CommittedOffset(0))
        member.leave()
    assert stage.offsets() == {0: 4}
    commit_from_outside(stage, None)
    assert stage.offsets() == {}


def test_a_consumer_that_never_joins_may_commit_under_an_instance_id():
    stage = Stage()
    offsets = ((stage.partition(0), CommittedOffset(4)),)
    commit = CommitClassic(ClassicMemberIdentity("billing", instance_id="b"), offsets)
    stage.ask(commit)
    assert stage.offsets() == {0: 4}
    (member,) = settled(stage, instance="a")
    with pytest.raises(PartitionsLost):
        stage.ask(commit)
    member.leave()
    with pytest.raises(PartitionsLost):
        member.commit({0: 1})


def test_a_stopped_group_resumes_from_either_side_and_a_running_one_from_neither():
    stage = Stage()
    (client,) = settled(stage)
    client.commit({0: 5})
    with pytest.raises(GroupInUse, match="Kafka clients"):
        stage.join()
    client.leave()

    member = stage.join()
    assert (member.ownership(0).committed, stage.describe().kind) == (CommittedOffset(5), "native")
    member.commit({0: 6})
    with pytest.raises(ProtocolMismatch, match="mq's own client"):
        stage.ask(Client(stage).joining())
    member.leave()

    settled(stage)
    assert (fetched(stage), stage.describe().kind) == ({0: CommittedOffset(6)}, "kafka")


def test_administrators_see_members_and_owners():
    stage = Stage()
    a, b = settled(stage, 2)
    b.commit({1: 3})
    assert stage.ask(ListGroups()) == (GroupSummary("billing", "kafka", 2, ("orders",)),)
    group = stage.describe()
    assert [(each.name, each.host, each.topics) for each in group.members] == [
        (each.name, "10.0.0.1", ("orders",)) for each in (a, b)
    ]
    assert [each.owner for each in group.partitions] == [a.member_id, b.member_id] * 2
    assert (group.generation.phase, group.generation.protocol) == ("stable", "range")


def test_seek_skip_and_delete_wait_until_the_group_has_stopped():
    stage = Stage()
    (client,) = settled(stage)
    client.commit({0: 5})
    partition = stage.partition(0)

    def changes():
        yield SkipRecord("billing", partition, 5)
        yield SeekGroup("billing", stage.describe().token, 7, ((partition, 2),))
        yield DeleteGroup("billing", stage.describe().token)

    for request in changes():
        with pytest.raises(GroupInUse, match="Stop them"):
            stage.ask(request)
    client.leave()
    for request, offsets in zip(
        changes(), ({0: CommittedOffset(6)}, {0: CommittedOffset(2)}, {}), strict=True
    ):
        stage.ask(request)
        assert fetched(stage) == offsets
    assert [key for key, value in dict(stage.offsets_records()).items() if value] == [
        b'["barrier"]'
    ]


def test_offsets_go_with_their_topic():
    stage = Stage(orders=4, refunds=1)
    (client,) = settled(stage)
    refund = stage.partition(0, "refunds")
    client.commit({1: 5})
    stage.ask(CommitClassic(client.sender, ((refund, CommittedOffset(1)),)))
    stage.delete_topic("refunds")
    assert stage.ask(CommitClassic(client.sender, ((refund, CommittedOffset(2)),))).refused == (
        refund,
    )
    assert fetched(stage) == {1: CommittedOffset(5)}


@pytest.mark.parametrize("start", [settled, Stage.join], ids=["kafka", "native"])
def test_only_the_offsets_of_topics_that_no_member_reads_are_deleted(start):
    stage = Stage(orders=4, refunds=1)
    both = stage.partition(0), stage.partition(0, "refunds")
    stage.ask(
        CommitClassic(
            ClassicMemberIdentity("billing"), tuple((each, CommittedOffset(1)) for each in both)
        )
    )
    start(stage)
    assert stage.ask(DeleteOffsets("billing", both)).refused == both[:1]
    stage.take_over()
    assert stage.ask(FetchOffsets("billing")).offsets == ((both[0], CommittedOffset(1)),)
    assert stage.ask(ListGroups())[0].topics == ("orders",)


def test_no_offset_is_deleted_while_a_members_topics_are_unknown():
    stage = Stage()
    settled(stage, protocol_type="connect")
    with pytest.raises(GroupInUse):
        stage.ask(DeleteOffsets("billing", (stage.partition(0),)))


def test_a_stopped_group_without_offsets_is_soon_forgotten():
    stage = Stage()
    (idle,), (reader,) = settled(stage, group="console"), settled(stage)
    reader.commit({0: 1})
    for client in (idle, reader):
        client.leave()
    for minutes, kept in ((9, ["billing", "console"]), (2, ["billing"])):
        stage.now += minutes * 60
        stage.wait(1)
        assert [each.name for each in stage.ask(ListGroups())] == kept


def test_the_records_of_a_classic_group_keep_their_form():
    stage = Stage()
    (client,) = settled(stage, instance="a")
    records = {key.decode(): value.decode() for key, value in stage.offsets_records()}
    assert records['["generation","billing"]'] == (
        '[2,{"number":1,"protocol_type":"consumer","phase":"stable","protocol":"range",'
        '"leader":"@a"}]'
    )
    assert records['["member","billing","@a"]'] == (
        f'[2,{{"member_id":"{client.member_id}","client_id":"client1","host":"10.0.0.1",'
        '"protocols":[["range","AAAAAAABAAZvcmRlcnNjbGllbnQx"]],"session_timeout_ms":3000,'
        '"rebalance_timeout_ms":10000,"instance_id":"a"}]'
    )
    assert records['["allotment","billing","@a"]'] == (
        '[2,{"data":"AAAAAAABAAZvcmRlcnMAAAAEAAAAAAAAAAEAAAACAAAAAw=="}]'
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1 << 30)), st.integers(0, 40), st.binary(max_size=8))
def test_a_payload_is_read_whatever_follows_it_and_a_damaged_one_harms_nothing(numbers, at, junk):
    whole = assignment(numbers)
    assert consumer_protocol.assigned_partitions(whole + junk) == {"orders": tuple(numbers)}
    assert consumer_protocol.subscribed_topics(subscription("b", "a") + junk) == ("a", "b")
    assert consumer_protocol.assigned_partitions(whole[: at % len(whole)]) == {}
    damaged = whole[:at] + junk + whole[at + len(junk) :]
    names = [
        *consumer_protocol.assigned_partitions(damaged),
        *consumer_protocol.subscribed_topics(damaged),
    ]
    assert all(name.isascii() and name.isprintable() for name in names)
