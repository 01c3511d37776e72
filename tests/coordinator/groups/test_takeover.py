from random import Random

import pytest
from msgspec.structs import replace

from mq.protocol.errors import Error, Fenced
from mq.protocol.groups import Assignment, InstanceInUse, LeaveGroup, MemberIdentity, SeekGroup
from tests.coordinator.groups.stage import Member, Stage


def test_a_change_of_coordinator_moves_no_partition_and_restarts_the_clocks():
    stage = Stage(orders=7, refunds=5)
    members = [stage.join("orders"), stage.join("orders", "refunds"), stage.join("refunds")]
    before = [member.assignment for member in members]
    members[0].alive = False
    stage.wait(2.5)
    stage.take_over()
    stage.wait(2.5)
    members[0].alive = True
    stage.run()
    for member, old in zip(members, before, strict=True):
        assert (member.error, member.assignment.ownerships) == (None, old.ownerships)
        assert member.assignment.version > old.version


def test_a_hand_over_goes_on_under_the_next_coordinator():
    stage = Stage()
    first = stage.join()
    first.yielding = False
    second = stage.join()
    stage.take_over()
    assert (first.numbers, second.numbers) == ({0, 1}, set())
    first.yielding = True
    stage.run()
    assert second.numbers == {2, 3}


def test_nobody_hears_of_an_assignment_or_a_commit_before_it_is_durable():
    stage = Stage(nodes=3)
    first = stage.join()
    stage.slow_disks = {3}
    calls = [
        stage.submit(first.committing({0: 1})),
        stage.submit(Member(stage, ("orders",)).joining),
    ]
    stage.wait(0.5)
    assert [call.result for call in calls] == [None, None]
    assert len(first.numbers) == 4
    stage.slow_disks = set()
    stage.wait(0.25)
    assert calls[0].result.refused == ()
    assert len(first.numbers) == 2


@pytest.mark.parametrize("kept", range(7))
def test_a_seek_that_a_crash_cut_short_can_be_repeated(kept, monkeypatch):
    monkeypatch.setattr("mq.coordinator.internal_topics.state_log.BATCH_BYTES", 1)
    stage = Stage()
    seek = SeekGroup("billing", None, 99, tuple((stage.partition(n), 7) for n in range(4)))
    stage.writes_allowed = kept
    assert stage.submit(seek).result is None
    stage.take_over()
    stage.ask(seek)
    assert stage.offsets() == dict.fromkeys(range(4), 7)


class Watched(Member):
    """Holds a partition from hearing of it until it confirms the release, or is told to go."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.holds = set()
        self.sent = []

    def heartbeat(self):
        if self.released == self.assignment.version:
            self.holds = set(self.ownerships)
        self.sent.append(super().heartbeat())
        return self.sent[-1]

    def _hear(self, assignment):
        super()._hear(assignment)
        self.holds |= set(self.ownerships)
        for other in self.stage.members:
            same_instance = (
                self.sender.instance_id and other.sender.instance_id == self.sender.instance_id
            )
            if other is not self and other.alive and not other.error and not same_instance:
                assert not self.holds & other.holds, "a partition has two owners"


def insist(stage, request, random):
    """Ask while coordinators crash in the middle of their writes."""
    while True:
        stage.writes_allowed = random.choice([None, random.randrange(10)])
        call = stage.submit(request)
        if stage.writes_allowed is not None:
            stage.take_over()
        stage.wait(0.125)
        if call.result is not None and not (
            isinstance(call.result, Error) and call.result.retriable
        ):
            return call.result


@pytest.mark.parametrize("seed", range(8))
def test_one_owner_at_a_time_and_no_commit_lost_through_crashes_and_repeats(seed, monkeypatch):
    monkeypatch.setattr("mq.coordinator.internal_topics.state_log.BATCH_BYTES", 1)
    monkeypatch.setattr("mq.coordinator.groups.ownership.STEPS_PER_SLICE", 15)
    random, stage = Random(seed), Stage(orders=6, refunds=3)
    sent, acknowledged = [], {}
    for step in range(1, 40):
        living = [each for each in stage.members if each.alive and not each.error]
        member = random.choice(living) if living else None
        action = random.choice(["join", "join", "leave", "commit", "commit", "dawdle", "repeat"])
        if action == "join" or member is None:
            topics = random.choice([("orders",), ("orders", "refunds")])
            instance = random.choice([None, None, "a", "b"])
            member = Watched(stage, topics, instance=instance, session=600, max_poll=600)
            reply = insist(stage, request := member.joining, random)
            if isinstance(reply, InstanceInUse):
                request = replace(request, replaces=reply.member_id)
                insist(stage, request, random)
                insist(
                    stage, LeaveGroup(MemberIdentity("billing", reply.member_id, instance)), random
                )
                reply = insist(stage, request, random)
            assert isinstance(reply, Assignment)
            stage.wait(0.125)
            member._hear(reply)
            stage.members.append(member)
            sent.append(request)
        elif action == "leave":
            member.alive = False
            sent.append(LeaveGroup(member.sender, random.choice(["closed", "stalled"])))
            insist(stage, sent[-1], random)
        elif action == "commit":
            numbers = [
                each.number for each in member.ownerships if each == stage.partition(each.number)
            ]
            sent.append(member.committing(dict.fromkeys(numbers, step)))
            refused = insist(stage, sent[-1], random).refused
            acknowledged |= {n: step for n in numbers if stage.partition(n) not in refused}
        elif action == "dawdle":
            member.yielding = not member.yielding
        else:
            insist(stage, random.choice(sent + member.sent), random)
        stage.run()
    for member in stage.members:
        member.yielding = True
        assert isinstance(member.error, Fenced | None), member.error
    stage.wait(0.5)
    assert stage.offsets() == acknowledged
    assert not any(each.moving for each in stage.describe().partitions)
