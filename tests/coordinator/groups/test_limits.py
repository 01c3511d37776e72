"""Offsets outlast any pause, and throwaway groups make room for others."""

import string
from random import Random
from uuid import UUID

import pytest
from msgspec.structs import replace

from mq.coordinator.groups import limits, records
from mq.coordinator.internal_topics import creation
from mq.protocol.classic_groups import ClassicMemberIdentity, CommitClassic, FetchOffsets
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import CommittedOffset, ListGroups, SeekGroup
from tests.coordinator.groups.classic_clients import settled
from tests.coordinator.groups.stage import Stage

HOUR = 3600
YEAR = 365 * 24 * HOUR


def run_once(stage, group, kind="native", seconds=0):
    member = stage.join(group=group) if kind == "native" else settled(stage, group=group)[0]
    member.commit({0: 5})
    if seconds:
        pass_time(stage, seconds)
    member.leave()
    stage.members.remove(member)


def commit_from_outside(stage, group, metadata=""):
    offsets = ((stage.partition(0), CommittedOffset(5, None, metadata)),)
    stage.ask(CommitClassic(ClassicMemberIdentity(group), offsets))


def pass_time(stage, seconds):
    stage.now += seconds
    stage.wait(0.25)


def names(stage):
    return {each.name for each in stage.ask(ListGroups())}


def generated(count):
    random = Random(1)
    return [f"job-{UUID(int=random.getrandbits(128))}" for _ in range(count)]


@pytest.mark.parametrize("kind", ["native", "kafka"])
def test_a_stopped_group_keeps_its_offsets_for_as_long_as_their_topic_lasts(kind):
    stage = Stage()
    stage.topic = replace(stage.topic, config=creation.CONFIG)
    stage.publish()
    run_once(stage, "billing", kind)
    pass_time(stage, YEAR)
    stage.take_over()
    pass_time(stage, YEAR)
    assert stage.offsets() == {0: 5}
    stage.delete_topic("orders")
    pass_time(stage, HOUR)
    assert names(stage) == set()


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_GROUPS", 20), ("MAX_OFFSETS", 80), ("MAX_CLUSTER_METADATA_BYTES", 2000)],
)
def test_throwaway_groups_exhaust_no_limit_and_push_out_no_other(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    stage = Stage()
    returning, running, *throwaways = generated(62)
    run_once(stage, "billing", "kafka")
    run_once(stage, returning)
    pass_time(stage, HOUR)
    run_once(stage, returning)
    pass_time(stage, YEAR)
    stage.join(group=running).commit({0: 5})
    for name in throwaways:
        commit_from_outside(stage, name, "m" * 100)
    run_once(stage, "audit")
    assert all(stage.offsets(name) == {0: 5} for name in ("billing", returning, running, "audit"))
    assert throwaways[-1] in names(stage)
    assert len(names(stage)) <= 24


def test_of_a_crowd_a_group_that_was_long_in_use_goes_last(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 12)
    stage = Stage()
    run_once(stage, "tenant-0", seconds=YEAR)
    for number in range(1, 30):
        commit_from_outside(stage, f"tenant-{number}")
        pass_time(stage, 60)
    assert stage.offsets("tenant-0") == {0: 5}


def test_a_few_groups_that_look_alike_stay_while_a_larger_crowd_takes_the_room(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 40)
    stage = Stage()
    for name in (tenants := [f"tenant-{number}" for number in range(10)]):
        run_once(stage, name)
    pass_time(stage, YEAR)
    for name in generated(60):
        commit_from_outside(stage, name)
    assert set(tenants) <= names(stage)


@pytest.mark.parametrize("way", ["for hours", "every few minutes"])
def test_groups_that_were_really_used_stay_however_alike_they_are(monkeypatch, way):
    monkeypatch.setattr(limits, "MAX_GROUPS", 12)
    stage = Stage()
    if way == "for hours":
        for number in range(12):
            run_once(stage, f"tenant-{number}", seconds=2 * HOUR)
    else:
        for _ in range(4):
            for name in generated(12):
                run_once(stage, name)
            pass_time(stage, 300)
    with pytest.raises(InvalidConfig, match="limit of 12 groups"):
        stage.join()
    assert len(names(stage)) == 12


def test_long_runs_that_each_draw_a_uuid_still_make_room(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 12)
    stage = Stage()
    for name in generated(13):
        run_once(stage, name, seconds=2 * HOUR)
    assert len(names(stage)) == 12


def test_groups_with_names_of_their_own_are_kept_and_a_new_one_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 20)
    stage = Stage()
    for letter in string.ascii_lowercase[:20]:
        commit_from_outside(stage, f"team-{letter}")
    pass_time(stage, YEAR)
    with pytest.raises(InvalidConfig, match="limit of 20 groups"):
        stage.join()
    assert len(names(stage)) == 20
    monkeypatch.setattr(limits, "_LEAST_UNLIKE", 20)
    stage.join()


def test_a_dropped_group_that_returns_is_told_so_until_it_is_given_a_place(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 12)
    monkeypatch.setattr(limits, "MAX_DROPPED_GROUPS", 3)
    stage = Stage()
    for name in (crowd := generated(17)):
        commit_from_outside(stage, name)
    stage.take_over()
    name = crowd[4]
    assert name not in names(stage)
    for come_back in (lambda: stage.join(group=name), lambda: stage.ask(FetchOffsets(name))):
        with pytest.raises(InvalidConfig, match="mq group seek"):
            come_back()
    assert "were dropped" in str(settled(stage, group=name)[0].error)
    assert stage.ask(FetchOffsets(crowd[1])).offsets == ()
    stage.ask(SeekGroup(name, None, 7, ((stage.partition(0), 3),)))
    stage.take_over()
    stage.join(group=name)
    assert stage.offsets(name) == {0: 3}


def test_a_group_stored_by_the_first_release_counts_as_long_in_use():
    _, metadata = records.decode(
        b'["group","g"]', b'[1,{"kind":"native","token":1,"empty_since_ms":1700000000000}]'
    )
    assert metadata.empty_since_ms - metadata.made_ms > YEAR * 1000
