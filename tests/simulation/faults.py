"""The faults. Each takes the nemesis and a node, and arranges its own end.

One that does not apply just now, or would pass what mq promises to survive, returns `SPARED`.
"""

from contextlib import closing

from mq.client.admin import reassignments, topics
from mq.log import layout
from mq.log.journal.frames import BLOCK_BYTES
from mq.log.offline import StoredLog, ValidBatch
from mq.records import HEADER_BYTES
from tests.simulation.network import OUTSIDE, Traffic, Weather
from tests.simulation.shard import ROOT

SPARED = object()

_SPACE_NOTICED_SECONDS = 2.0  # An idle shard looks at its free space once a second.


# The network.


def isolate(nemesis, node):
    """From everything, or from the other nodes but not its clients, or in one respect."""
    traffic = nemesis.random.choice((*Traffic.__members__.values(), Traffic.ALL))
    nemesis.cut([node.id], [OUTSIDE, *nemesis.others(node)], traffic)


def cut_link(nemesis, node):
    if not (others := nemesis.others(node)):
        return SPARED
    return nemesis.cut([node.id], [nemesis.random.choice(others)], Traffic.BETWEEN_NODES)


def split(nemesis, node):
    others = nemesis.others(node)
    side = [node.id, *nemesis.random.sample(others, len(others) // 2)]
    nemesis.cut(side, [other for other in others if other not in side], Traffic.BETWEEN_NODES)


def starve(nemesis, node):
    """It gets no records, but stays alive for the coordinator."""
    nemesis.block(nemesis.others(node), [node.id], Traffic.REPLICATION, holds=False)


def hold_reports(nemesis, node):
    """What its shards tell the coordinator arrives late, unlike its heartbeats."""
    nemesis.block([node.id], nemesis.world.nodes, Traffic.REPORTS, holds=True)


def hold_replica_fetches(nemesis, node):
    """Its leaders hear late how far it has come."""
    nemesis.block([node.id], nemesis.others(node), Traffic.REPLICATION, holds=True)


def hold_metadata(nemesis, node):
    """It goes on with old metadata."""
    nemesis.block(nemesis.world.nodes, [node.id], Traffic.MEMBERSHIP, holds=True)


def storm(nemesis, _):
    pick, network = nemesis.random.choice, nemesis.world.network
    shares = (pick((0, 0.05, 0.25)) for _ in range(3))
    network.weather = Weather(*shares, longest_delay_seconds=pick((0.05, 0.5, 3.0)))
    nemesis.later(setattr, network, "weather", Weather())


def echo(nemesis, _):
    """What is sent in the next moment arrives again, much later."""
    network = nemesis.world.network
    network.weather = Weather(duplicated=1.0, longest_delay_seconds=3.0)
    nemesis.later(setattr, network, "weather", Weather(), seconds=0.01)


def break_connections(nemesis, node):
    """Clients reconnect and retry, while what they sent before is still on its way."""
    if node.plane is None:
        return SPARED
    for connection in list(node.plane.router.connections.values()):
        connection.reset(linger_seconds=nemesis.duration())
    return None


# The store.


def store_outage(nemesis, _):
    nemesis.cut(list(nemesis.world.nodes), [OUTSIDE], Traffic.STORE)


def store_timeouts(nemesis, _):
    nemesis.world.store.timeouts = nemesis.random.choice((0.3, 0.7))
    nemesis.later(setattr, nemesis.world.store, "timeouts", 0.0)


# Processes.


def pause_process(nemesis, node):
    return _pause(nemesis, nemesis.random.sample(node.processes, bool(node.processes)))


def pause_coordinator(nemesis, node):
    return _pause(nemesis, [node.coordinator] if node.coordinator else [])


def pause_node(nemesis, node):
    return _pause(nemesis, node.processes)


def _pause(nemesis, processes):
    seconds = nemesis.duration()
    for process in processes:
        nemesis.world.clock.note(process, "is paused for %.3f s", seconds)
        process.pause()
        nemesis.later(process.resume, seconds=seconds)
    return None if processes else SPARED


def kill_node(nemesis, node):
    node.kill()
    nemesis.later(node.start)


def kill_data_plane(nemesis, node):
    node.kill_plane()
    nemesis.later(node.start)


def kill_coordinator(nemesis, node):
    node.kill_coordinator()
    nemesis.later(node.start)


def stop_cleanly(nemesis, node):
    if node.plane is None:
        return SPARED
    return node.plane.call(node.plane.stop, lambda: nemesis.later(node.start))


def stay_away(nemesis, node):
    """A clean stop, unless another node is down, so that the rest go on working."""
    if any(each.plane is None or each.plane.is_stopping for each in nemesis.world.nodes.values()):
        return SPARED
    seconds = nemesis.duration()
    return node.plane.call(node.plane.stop, lambda: nemesis.later(node.start, seconds=seconds))


# Disks.


def crash(nemesis, node):
    """The power fails. A partition that need not survive that is written out first."""
    losses, harmed = nemesis.world.losses, []
    for partition in losses.unsynced_on(node):
        if losses.can_bear(node, [partition]):
            harmed.append(partition)
        else:
            node.disk.write_out(layout.partition_folder(ROOT, partition.id))
    losses.note_loss(node, harmed)
    nemesis.world.coverage["crashes with unsynced records"] += bool(harmed)
    node.crash()
    nemesis.later(node.start)


def crash_mid_write(nemesis, node):
    """Between two steps of a roll, a checkpoint, a truncation or whatever the disk does next."""
    node.on_power_cut = lambda: crash(nemesis, node)
    node.disk.steps_left = nemesis.random.randrange(12)
    nemesis.later(setattr, node.disk, "steps_left", None, seconds=4.0)


def crash_all(nemesis, node):
    for node_id in (node.id, *nemesis.others(node)):
        crash(nemesis, nemesis.world.nodes[node_id])


def wipe(nemesis, node):
    losses = nemesis.world.losses
    if not losses.can_bear(node, losses.held_by(node)):
        return SPARED
    losses.note_loss(node, losses.held_by(node))
    node.wipe()
    return nemesis.later(node.start)


def flip_bit(nemesis, node):
    """In any file of a partition, most often among its batches."""
    world, disk = nemesis.world, node.disk
    partition = nemesis.some_partition()
    folder = layout.partition_folder(ROOT, partition.id)
    if not (disk.exists(folder) and world.losses.can_bear(node, [partition])):
        return SPARED
    paths = [path for path in disk.files(folder) if disk.contents(path)]
    weights = [5 if path.suffix == layout.BATCHES else 1 for path in paths]
    (path,) = nemesis.random.choices(paths, weights)
    return _flip(world, node, partition, path, nemesis.random.randrange(len(disk.contents(path))))


def flip_everywhere(nemesis, node):
    """In every replica of a partition, each time in another committed batch.

    That is past the bound on harm, but every record keeps all its copies but one.
    """
    world, partition = nemesis.world, nemesis.some_partition()
    if len(partition.isr) < max(len(partition.replicas), 2) or world.losses.has_harm_in(partition):
        return SPARED
    logs = [world.watcher.log_of(partition, node_id) for node_id in partition.replicas]
    if None in logs:
        return SPARED
    shared = range(max(log.base_offset for log in logs), min(log.high_watermark for log in logs))
    taken = set()
    for node_id in partition.replicas:
        holder, folder = world.nodes[node_id], layout.partition_folder(ROOT, partition.id)
        stored = StoredLog(holder.disk, folder)
        batches = [
            (segment.path, piece)
            for segment in stored.segments
            for piece in stored.pieces(segment)
            if isinstance(piece, ValidBatch)
            and piece.header.base_offset in shared
            and piece.header.base_offset not in taken
        ]
        if batches:
            path, (position, header, _) = nemesis.random.choice(batches)
            taken.add(header.base_offset)
            within = nemesis.random.choice((HEADER_BYTES, header.size))
            _flip(world, holder, partition, path, position + nemesis.random.randrange(within))
    return None if taken else SPARED


def flip_journal(nemesis, node):
    """After a kill. That may harm all of the node's replicas, most of all at a frame's start."""
    world, disk, folder = nemesis.world, node.disk, ROOT / layout.JOURNAL
    held = world.losses.held_by(node)

    def age(path):  # Their names are not drawn from the seed.
        with closing(disk.open(path)) as file:
            return file.modified_ms()

    blocks = [
        (path, start)
        for path in sorted(disk.files(folder) if disk.exists(folder) else (), key=age)
        if path.suffix == layout.JOURNAL_FILE and (contents := disk.contents(path))
        for start in range(0, len(contents) - BLOCK_BYTES + 1, BLOCK_BYTES)
        if any(contents[start : start + 4])
    ]
    if not (blocks and world.losses.can_bear(node, held)):
        return SPARED
    world.losses.note_loss(node, held)
    node.kill()
    path, start = nemesis.random.choice(blocks[-nemesis.random.choice((4, len(blocks))) :])
    position = start + nemesis.random.randrange(nemesis.random.choice((80, 300)))
    world.clock.note(node, "has a bit flipped at byte %d of a file of its journal", position)
    disk.flip_bit(path, position)
    return nemesis.later(node.start)


def _flip(world, node, partition, path, position):
    disk = node.disk
    world.clock.note(node, "has a bit flipped at byte %d of %s", position, path)
    disk.flip_bit(path, position)
    damaged = disk.contents(path)[: position + 1]
    return world.losses.note_damage(
        node, partition, lambda: disk.exists(path) and disk.contents(path).startswith(damaged)
    )


def fail_disk(nemesis, node):
    """Writes or syncs fail, until an operator repairs the disk and restarts the node."""
    losses, plane = nemesis.world.losses, node.plane
    if plane is None or not losses.can_bear(node, losses.held_by(node)):
        return SPARED
    setattr(node.disk, nemesis.random.choice(("failing_syncs", "failing_writes")), True)
    for partition in losses.held_by(node):
        losses.note_damage(node, partition, lambda: node.plane is plane)

    def repair():
        if node.plane is plane:
            node.kill()
            node.start()

    return nemesis.later(repair)


def fill_disk(nemesis, node):
    """Wholly, or down to the reserve."""
    left_bytes = nemesis.random.choice((0, nemesis.world.shape.reserve_bytes))
    node.disk.capacity_bytes = node.disk.used_bytes() + left_bytes + nemesis.random.randrange(2000)

    def make_room():
        node.disk.capacity_bytes = None
        nemesis.calm_at = nemesis.world.clock.now + _SPACE_NOTICED_SECONDS

    nemesis.later(make_room)


def slow_disk(nemesis, node):
    node.disk_seconds, node.disk.cold = 0.4, True
    nemesis.later(setattr, node, "disk_seconds", nemesis.world.shape.disk_seconds)
    nemesis.later(setattr, node.disk, "cold", False)


# An administrator.


def move_replicas(nemesis, _):
    world = nemesis.world
    count = nemesis.random.randint(world.shape.min_isr, min(len(world.nodes), 4))
    replicas = nemesis.random.sample(list(world.nodes), max(count, world.shape.replicas - 1))
    topic_id, number = partition_id = nemesis.some_partition().id
    if len(replicas) == 1 and world.losses.is_damaged(partition_id, replicas[0]):
        return SPARED  # The move would give up the only sound copy of a batch.
    topic = world.watcher.view.topics[topic_id].name
    world.clock.note("admin", "moves partition %d of %s to %s", number, topic, replicas)
    world.administer(reassignments.move_replicas, topic, number, replicas, throttle=None)
    return None


def change_min_isr(nemesis, _):
    world = nemesis.world
    config = {"min.insync.replicas": str(world.shape.min_isr + nemesis.random.randrange(2))}
    world.clock.note("admin", "sets %s", config)
    world.administer(topics.alter_topic, world.shape.topics[-1], config)


WEIGHTS = {
    isolate: 4,
    cut_link: 2,
    split: 1,
    starve: 3,
    hold_reports: 1,
    hold_replica_fetches: 1,
    hold_metadata: 1,
    storm: 3,
    echo: 1,
    break_connections: 2,
    store_outage: 1,
    store_timeouts: 2,
    pause_process: 2,
    pause_coordinator: 1,
    pause_node: 1,
    kill_node: 2,
    kill_data_plane: 2,
    kill_coordinator: 1,
    stop_cleanly: 3,
    crash: 4,
    crash_mid_write: 2,
    crash_all: 1,
    wipe: 3,
    flip_bit: 3,
    flip_everywhere: 2,
    flip_journal: 2,
    fail_disk: 1,
    fill_disk: 1,
    slow_disk: 1,
    move_replicas: 3,
    change_min_isr: 1,
}
