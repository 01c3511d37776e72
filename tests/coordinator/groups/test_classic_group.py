"""Kafka's classic groups: joins, rebalances, static members and changes of coordinator."""

from collections import defaultdict
from random import Random

import pytest
from msgspec.structs import replace

from mq.coordinator.groups import classic_group, context
from mq.protocol import classic_groups
from mq.protocol.classic_groups import (
    ClassicMemberIdentity,
    GroupProtocol,
    IdOffered,
    LeaveClassic,
    SyncClassic,
)
from mq.protocol.errors import (
    Fenced,
    InvalidConfig,
    MessageTooLarge,
    NotCoordinator,
    PartitionsLost,
    ProtocolMismatch,
    Rebalancing,
    StaleGeneration,
)
from mq.protocol.groups import ListGroups
from tests.coordinator.groups.classic_clients import Client, settled
from tests.coordinator.groups.stage import STEP, Stage

ALL = {0, 1, 2, 3}


def shares(*clients):
    return sorted(sorted(each.numbers) for each in clients)


def test_members_that_start_together_share_the_first_generation():
    stage = Stage()
    a, b = settled(stage, 2)
    assert shares(a, b) == [[0, 2], [1, 3]]
    assert (a.generation, b.generation) == (1, 1)
    assert [peer.member_id for peer in a.joined.peers] == [a.member_id, b.member_id]
    assert (b.joined.leader_id, b.joined.peers) == (a.member_id, ())


def test_a_member_that_comes_or_leaves_begins_a_generation():
    stage = Stage()
    (a,) = settled(stage)
    (b,) = settled(stage)
    assert shares(a, b) == [[0, 2], [1, 3]]
    assert a.leave() == (None,)
    stage.wait(1)
    assert b.history == [(2, {1, 3}), (3, ALL)]


def test_an_offered_id_stores_nothing_and_serves_once_within_a_session():
    stage = Stage()
    used, lapsed = Client(stage), Client(stage)
    for client in (used, lapsed):
        offer = stage.ask(client.joining())
        assert isinstance(offer, IdOffered)
        client.member_id = offer.member_id
    assert stage.ask(ListGroups()) == ()
    used.start()
    stage.wait(4)
    used.leave()
    for client in (used, lapsed):
        with pytest.raises(PartitionsLost):
            stage.ask(client.joining())


def test_only_the_latest_offers_are_kept(monkeypatch):
    monkeypatch.setattr(classic_group, "MAX_OFFERS", 1)
    stage = Stage()
    client = Client(stage)
    client.member_id = stage.ask(client.joining()).member_id
    stage.ask(Client(stage).joining())
    with pytest.raises(PartitionsLost):
        stage.ask(client.joining())


def test_a_repeated_join_changes_nothing_unless_it_is_the_leaders_or_brings_news():
    stage = Stage()
    leader, follower = settled(stage, 2)
    follower.rejoin()
    stage.wait(1)
    assert follower.history == [(1, {1, 3})] * 2
    leader.rejoin()
    stage.wait(1)
    assert follower.generation == 2
    follower.topics = ("orders", "refunds")
    follower.rejoin()
    stage.wait(1)
    assert leader.generation == 3


def test_a_silent_member_expires_and_one_that_waits_for_it_does_not():
    stage = Stage()
    (slow,) = settled(stage, session_timeout_ms=8000)
    slow.alive = False
    waiting = Client(stage, session_timeout_ms=1000).start()
    stage.wait(7)
    member_id = waiting.member_id
    assert waiting.numbers is None
    stage.wait(2)
    assert (waiting.member_id, waiting.numbers) == (member_id, ALL)
    assert any("session timeout" in line for line in stage.log)


def test_a_member_that_has_waited_for_its_share_gets_a_whole_session_with_it():
    stage = Stage()
    leader, follower = Client(stage), Client(stage, session_timeout_ms=6000)
    leader.syncs = False
    leader.start()
    follower.start()
    stage.wait(2)
    follower.alive = False
    stage.ask(leader.syncing())
    stage.wait(5.5)
    assert follower.commit({1: 1}).refused == ()


def test_a_member_that_does_not_join_again_in_time_is_removed():
    stage = Stage()
    (stubborn,) = settled(stage)
    stubborn.rejoins = False
    newcomer = Client(stage).start()
    stage.wait(9)
    assert newcomer.numbers is None
    stage.wait(2)
    assert newcomer.numbers == ALL
    assert isinstance(stubborn.error, PartitionsLost)


@pytest.mark.parametrize("place", [0, 1], ids=["leader", "follower"])
def test_a_member_that_never_syncs_is_removed(place):
    stage = Stage()
    clients = [Client(stage), Client(stage)]
    idle = clients[place]
    idle.syncs = idle.rejoins = False
    for client in clients:
        client.start()
    stage.wait(12)
    assert clients[1 - place].numbers == ALL


def test_the_protocol_is_the_most_wanted_of_those_that_all_offer():
    stage = Stage()
    offers = [("own", "range", "sticky"), ("sticky", "range"), ("other", "sticky", "range")]
    clients = [Client(stage, protocols=each).start() for each in offers]
    stage.wait(1)
    assert {each.joined.protocol for each in clients} == {"sticky"}
    for unfit in (Client(stage, protocols=("own",)), Client(stage, protocol_type="connect")):
        with pytest.raises(ProtocolMismatch, match="billing"):
            stage.ask(unfit.joining())


def test_a_static_member_restarts_without_a_rebalance_and_fences_its_predecessor():
    stage = Stage()
    leader, other = Client(stage, instance="a").start(), Client(stage).start()
    stage.wait(1)
    (successor,) = settled(stage, instance="a")
    assert successor.history == leader.history
    assert successor.joined.predecessor_id == leader.member_id
    assert len(other.history) == 1
    assert isinstance(leader.error, Fenced)
    with pytest.raises(Fenced):
        leader.commit({0: 1})


def test_a_static_member_that_restarts_with_other_topics_begins_a_generation():
    stage = Stage()
    settled(stage, instance="a")
    (successor,) = settled(stage, instance="a", topics=("orders", "refunds"))
    assert successor.generation == 2


def test_a_static_member_that_misses_a_rebalance_keeps_its_share_while_its_session_lasts():
    stage = Stage()
    (away,) = settled(stage, instance="a", session_timeout_ms=15_000)
    away.alive = False
    newcomer = Client(stage).start()
    stage.wait(11)
    assert newcomer.numbers == {1, 3}
    stage.wait(5)
    assert newcomer.numbers == ALL


def test_an_administrator_removes_a_static_member_by_its_instance():
    stage = Stage()
    settled(stage, instance="a")[0].alive = False
    named = (("former", "a"), (None, "b"), (None, "a"))
    fenced, unknown, removed = stage.ask(LeaveClassic("billing", named))
    assert (fenced.code, unknown.code, removed) == (Fenced.code, PartitionsLost.code, None)
    assert stage.describe().members == ()


def test_late_requests_of_a_former_generation_are_refused():
    stage = Stage()
    (a,) = settled(stage)
    late = [a.syncing(), a.beating(), a.committing({0: 1})]
    settled(stage)
    for request in late:
        with pytest.raises(StaleGeneration):
            stage.ask(request)
    assert (a.numbers, stage.offsets()) == ({0, 2}, {})


def test_a_member_commits_while_others_join_but_not_before_it_has_its_new_share():
    stage = Stage()
    (a,) = settled(stage)
    a.rejoins = a.syncs = False
    Client(stage).start()
    a.commit({0: 5})
    a.rejoin()
    stage.run()
    with pytest.raises(Rebalancing):
        a.commit({0: 6})
    assert stage.offsets() == {0: 5}


def test_nobody_hears_a_generation_or_a_share_before_it_is_durable():
    stage = Stage()
    client = Client(stage)
    client.syncs = False
    client.start()
    stage.writes_allowed = 0
    stage.wait(1)
    assert client.joined is None
    stage.take_over()
    stage.wait(1)
    stage.writes_allowed = 0
    call = stage.submit(client.syncing())
    stage.wait(1)
    assert (client.generation, call.result) == (1, None)


def test_a_stable_group_rides_out_a_change_of_coordinator():
    stage = Stage()
    a, b = Client(stage, instance="a").start(), Client(stage).start()
    stage.wait(1)
    stage.take_over()
    stage.wait(12)
    assert (a.history, b.history) == ([(1, {0, 2})], [(1, {1, 3})])
    b.commit({1: 7})
    assert stage.ask(b.syncing()).assignment == b.share


def test_a_waiting_join_is_answered_when_the_coordinator_steps_down():
    stage = Stage()
    settled(stage)[0].alive = False
    call = stage.submit(Client(stage, takes_offer=False).joining())
    stage.term.event(stage.term.groups.close, NotCoordinator("It has stepped down."))
    assert isinstance(call.result, NotCoordinator)


@pytest.mark.parametrize(
    ("module", "limit", "value", "error"),
    [
        (context, "MAX_GROUP_MEMBERS", 1, InvalidConfig),
        (context, "MAX_MEMBERS", 1, InvalidConfig),
        (classic_groups, "MAX_SUBSCRIPTION_BYTES", 50, MessageTooLarge),
        (classic_groups, "MAX_GROUP_SUBSCRIPTION_BYTES", 100, MessageTooLarge),
        (classic_groups, "MAX_PAYLOAD_BYTES", 100, MessageTooLarge),
    ],
)
def test_members_and_their_payloads_are_bounded(module, limit, value, error, monkeypatch):
    stage = Stage()
    settled(stage, instance="a")
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(error, match=f"limit of {value}"):
        stage.ask(replace(Client(stage).joining(), protocols=(GroupProtocol("range", bytes(80)),)))
    assert settled(stage, instance="a")[0].numbers == ALL


def test_the_largest_assignment_is_stored_and_a_larger_one_is_refused():
    stage = Stage()
    client = Client(stage)
    client.syncs = False
    client.start()
    stage.wait(1)
    largest = bytes(classic_groups.MAX_ASSIGNMENT_BYTES)
    with pytest.raises(MessageTooLarge, match="billing"):
        stage.ask(SyncClassic(client.sender, ((client.member_id, largest + b"!"),)))
    stage.ask(SyncClassic(client.sender, ((client.member_id, largest),)))
    stage.take_over()
    assert stage.ask(SyncClassic(client.sender)).assignment == largest


def test_a_request_for_an_unknown_group_makes_none():
    stage = Stage()
    with pytest.raises(PartitionsLost):
        stage.ask(SyncClassic(ClassicMemberIdentity("billing", 1, "somebody")))
    assert stage.ask(ListGroups()) == ()


@pytest.mark.parametrize("seed", range(8))
def test_a_partition_has_one_owner_in_a_generation_and_the_group_settles(seed, monkeypatch):
    # One record to a batch, so that a coordinator can die between any two.
    monkeypatch.setattr("mq.coordinator.internal_topics.state_log.BATCH_BYTES", 1)
    random, stage, clients = Random(seed), Stage(orders=7), []
    for _ in range(40):
        running = [each for each in clients if each.alive and not each.error]
        action = random.choice(["start", "start", "die", "leave", "rejoin", "crash", "crash"])
        if action == "crash":
            stage.writes_allowed = random.randrange(6)
        if action in ("start", "crash") and len(running) < 5:
            clients.append(Client(stage, instance=random.choice([None, None, "a", "b"])).start())
        elif running and action == "rejoin":
            random.choice(running).rejoin()
        elif running:
            gone = random.choice(running)
            gone.alive = False
            if action == "leave":
                stage.submit(LeaveClassic("billing", ((gone.member_id, gone.instance),)))
        stage.wait(random.randrange(6) * STEP)
        if action == "crash":
            stage.take_over()
    clients.append(Client(stage).start())
    stage.wait(15)

    owners = defaultdict(set)
    for client in clients:
        for generation, numbers in client.history:
            for number in numbers:
                owners[generation, number].add(client.instance or client.name)
    assert {len(each) for each in owners.values()} == {1}
    running = [each for each in clients if each.alive and not each.error]
    assert sorted(number for each in running for number in each.numbers) == list(range(7))
    assert len({each.generation for each in running}) == 1
    assert all(isinstance(each.error, Fenced | None) for each in clients)
    described = {each.partition.number: each.owner for each in stage.describe().partitions}
    assert described == {number: each.member_id for each in running for number in each.numbers}
