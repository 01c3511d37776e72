"""The lease, and what is written to a store that is slow, down, shared or not the cluster's own."""

import json

import pytest

from mq.coordinator.core import Role
from mq.coordinator.effects import StoreSwap
from mq.coordinator.store import metadata_log
from mq.protocol.control import AlterTopic, CreateTopic, DescribeCoordinator
from mq.protocol.errors import NotCoordinator, Unavailable
from tests.coordinator.rig import Rig, unavailable

ORDERS = CreateTopic(1 << 40, "orders", 500, None, {})


@pytest.fixture
def rig():
    return Rig()


def carries_an_entry(call):
    return isinstance(call, StoreSwap) and len(call.writes) > 1


def test_a_standby_turns_requests_away(rig):
    with pytest.raises(NotCoordinator):
        rig.ask(ORDERS, rig.hosts[2])


def test_a_coordinator_that_wakes_after_its_successor_writes_nothing(rig):
    sleeper = rig.hosts[1]
    sleeper.paused = True
    rig.until(lambda: not rig.view.nodes[1].alive)
    sleeper.paused, sleeper.cut_off = False, True
    before = dict(rig.store.values)
    assert sleeper.coordinator.role is Role.ACTIVE
    caller = rig.submit(ORDERS, sleeper)
    assert isinstance(rig.replies[caller], NotCoordinator)
    assert rig.store.values == before
    sleeper.cut_off = False
    rig.until(lambda: rig.view.nodes[1].alive)
    assert rig.active is not sleeper


def test_a_deposed_coordinator_does_not_take_a_newer_node_for_a_rolled_back_store(rig):
    sleeper, host = rig.hosts[1], rig.hosts[3]
    old_hint = host.hint
    sleeper.paused = True
    rig.until(lambda: not rig.view.nodes[1].alive)
    sleeper.paused = False
    host.hint, new_hint = old_hint, host.hint
    sleeper.coordinator.due = rig.now + 1
    rig.start_data_plane(3)
    rig.run(2)
    assert sleeper.coordinator.role is Role.STANDBY
    assert host.fatal is None
    host.membership.hint(new_hint, rig.now)
    rig.until(lambda: host.node_epoch)


def test_a_write_that_times_out_yet_applies_counts_once(rig):
    host = rig.active

    def apply_then_time_out(call):
        answer = rig.store.answer(call)
        if not carries_an_entry(call):
            return answer
        host.store = None
        return unavailable(call)

    host.store = apply_then_time_out
    revision = rig.view.revision
    with pytest.raises(Unavailable):
        rig.ask(ORDERS)
    rig.run(0.5)
    rig.ask(ORDERS)
    assert (rig.view.revision, rig.view.coordinator_epoch) == (revision + 1, 1)


def test_a_write_that_is_confirmed_late_does_not_prolong_the_lease(rig):
    """Standbys count from when it landed. Only a write of the head can stop their takeover."""
    host, landed = rig.active, []

    def apply_then_time_out(call):
        if not landed and carries_an_entry(call):
            landed.append(rig.now)
        elif landed and rig.now > landed[0] + metadata_log.LEASE_SECONDS - 0.15:
            return rig.store.answer(call)
        elif landed:
            return unavailable(call)
        answer = rig.store.answer(call)
        return unavailable(call) if landed else answer

    host.store = apply_then_time_out
    rig.submit(ORDERS)
    rig.run(5)
    assert landed
    assert (rig.active, rig.view.coordinator_epoch) == (host, 1)


def test_a_write_that_timed_out_cannot_land_later(rig):
    host, held = rig.active, []
    host.store = lambda call: held.append(call) or unavailable(call)
    rig.submit(ORDERS)
    host.store = None
    rig.run(0.5)
    rig.create()
    assert carries_an_entry(held[0])
    assert rig.store.answer(held[0]) is False


def test_an_outage_decides_nothing_and_its_end_expires_nobody(rig):
    rig.create(partitions=3)
    before = rig.view.snapshot()
    for host in rig.hosts.values():
        host.store = unavailable
    rig.run(1)
    rig.hosts[3].healthy = False
    rig.run(60)
    with pytest.raises(Unavailable, match="switched off"):
        rig.ask(ORDERS)
    assert "switched off" in rig.ask(DescribeCoordinator()).store_error
    assert sum("switched off" in line for line in rig.log) == 3
    for host in rig.hosts.values():
        host.store = None
    rig.run(0.3)
    rig.hosts[3].healthy = True
    rig.run(5)
    assert rig.view.snapshot() == before


def test_a_coordinator_that_alone_loses_the_store_is_replaced_and_its_node_lives(rig):
    rig.hosts[1].store = unavailable
    rig.run(10)
    assert rig.hosts[1].view.coordinator != 1
    assert not any("is dead" in line for line in rig.log)


def test_a_topic_whose_coordinator_dies_between_its_writes_never_shows_in_part(rig, monkeypatch):
    monkeypatch.setattr(metadata_log, "CHUNK_BYTES", 500)
    written = []

    def die_at_the_third(call):
        written.extend([call] * carries_an_entry(call))
        if len(written) == 3:
            rig.kill(1)
        return rig.store.answer(call)

    rig.hosts[1].store = die_at_the_third
    rig.submit(ORDERS)
    rig.until(lambda: not rig.view.nodes[1].alive)
    assert (rig.view.topics, rig.view.partitions) == ({}, {})

    rig.ask(ORDERS)
    rig.hosts[1].store = None
    rig.restart(1)
    rig.bury(rig.active.node_id)
    rig.restart(3)
    assert len(rig.hosts[3].view.partitions) == 500


def test_the_store_stays_small_and_a_restart_finds_the_same_state():
    rig = Rig(nodes=1)
    topic = rig.create(partitions=3)
    for number in range(1500):
        rig.submit(AlterTopic(topic.id, {"retention.ms": str(number)}))
        rig.run(0.02)
    assert len(rig.store.values) < 500
    rig.stop(1)
    rig.restart(1)
    assert rig.view.topics[topic.id].config.retention_ms == 1499
    assert [partition.leader for partition in rig.view.partitions.values()] == [1, 1, 1]


def with_head(values, **fields):
    head = json.loads(values[metadata_log.HEAD_KEY]) | fields
    return values | {metadata_log.HEAD_KEY: json.dumps(head).encode()}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda early, late: {}, "is empty"),
        (lambda early, late: early, "was rolled back"),
        (lambda early, late: Rig(seed=1).store.values, "another cluster"),
        (lambda early, late: with_head(late, format=3), "format version 3"),
        (lambda early, late: late | {metadata_log.HEAD_KEY: b"\xff"}, "is damaged"),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_a_store_that_is_not_the_clusters_own_is_never_written(rig, spoil, cause, restart):
    early = dict(rig.store.values)
    rig.create()
    rig.run(0.5)
    rig.store.values = spoil(early, rig.store.values)
    rig.store.swaps.clear()
    if restart:
        for name in rig.hosts:
            rig.start(name)
    rig.until(lambda: all(host.fatal for host in rig.hosts.values()))
    assert all(cause in host.fatal for host in rig.hosts.values())
    assert rig.store.swaps == []


@pytest.mark.parametrize("spoil", [lambda chunk: None, lambda chunk: chunk[:-3] + b"xyz"])
def test_a_missing_or_damaged_chunk_is_fatal(spoil):
    rig = Rig(nodes=1)
    key = max(rig.store.values)
    rig.store.swap({}, {key: spoil(rig.store.values[key])})
    rig.start(1)
    rig.until(lambda: rig.hosts[1].fatal)
    assert "is damaged" in rig.hosts[1].fatal
