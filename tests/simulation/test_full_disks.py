"""What a cluster does while a disk stays full, which a run's passing faults do not show."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.history.history import Outcome
from tests.simulation.runs import contained
from tests.simulation.workloads import Producing
from tests.simulation.world import World

RESERVE_BYTES = 64 << 10


@contextmanager
def busy_world(seed):
    """Its followers may lag for longer than a send waits."""
    world = World(seed, "full-disks")
    world.shape = replace(
        world.shape,
        reserve_bytes=RESERVE_BYTES,
        lag_seconds=30.0,
        client_timeout_seconds=4.0,
        value_bytes=3000,
    )
    with contained(world):
        world.start()
        world.workloads = [Producing(world), Producing(world)]
        world.clock.run(1.0)
        yield world
        world.judge()


def fill(node, left_bytes):
    node.disk.capacity_bytes = node.disk.used_bytes() + left_bytes


def leaders(world):
    return sorted(partition.leader for partition in world.watcher.view.partitions.values())


def epochs(world):
    return [partition.leader_epoch for partition in world.watcher.view.partitions.values()]


def failures(world):
    return world.history.count(Outcome.FAILED) + world.history.count(Outcome.UNKNOWN)


@pytest.mark.parametrize(("seed", "left_bytes"), [(1, 0), (2, RESERVE_BYTES), (3, 0)])
def test_a_full_node_hands_over_no_send_fails_and_it_leads_again_once_it_has_room(seed, left_bytes):
    with busy_world(seed) as world:
        node = world.nodes[seed]
        fill(node, left_bytes)
        world.clock.run(8.0)
        assert node.id not in leaders(world)
        node.disk.capacity_bytes = None
        world.wait_for(lambda: None if leaders(world) == [1, 2, 3] else "it leads nothing")
        world.finish()
        assert failures(world) == 0


@pytest.mark.parametrize(
    ("room_bytes", "room_seconds"), [(RESERVE_BYTES + 8000, 8.0), (1 << 30, 2.0)]
)
def test_space_that_comes_and_goes_moves_leaders_once(room_bytes, room_seconds):
    with busy_world(4) as world:
        node = world.nodes[1]
        fill(node, RESERVE_BYTES // 2)
        world.clock.run(2.0)
        assert node.id not in leaders(world)
        after_the_handover = epochs(world)
        for _ in range(2):
            fill(node, room_bytes)
            world.clock.run(room_seconds)
            assert world.watcher.view.nodes[node.id].disk_full
            fill(node, RESERVE_BYTES // 2)
            world.clock.run(1.5)
        assert epochs(world) == after_the_handover
        node.disk.capacity_bytes = None
        world.finish()


def test_with_too_few_disks_left_sends_are_refused_outright_and_the_isr_keeps_its_minimum():
    with busy_world(5) as world:
        for node_id in (1, 2):
            fill(world.nodes[node_id], RESERVE_BYTES)
        world.clock.run(8.0)
        assert world.history.count(Outcome.FAILED) > 0
        assert world.history.count(Outcome.UNKNOWN) == 0
        assert all(len(each.isr) >= 2 for each in world.watcher.view.partitions.values())
        world.nodes[2].disk.capacity_bytes = None
        world.clock.run(4.5)
        refused = failures(world)
        world.clock.run(4.0)
        assert failures(world) == refused
        world.nodes[1].disk.capacity_bytes = None
        world.finish()
