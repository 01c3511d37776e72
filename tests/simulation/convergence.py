"""What a cluster must come to once the faults stop."""

from mq.log import LogDamaged, is_patchable
from mq.log.layout import partition_folder
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import RecordCursor
from tests.simulation.events import Violation
from tests.simulation.shard import ROOT

_READ_BYTES = 1 << 20


def unrecovered(world):
    """What keeps the cluster from full health, if anything."""
    view = world.watcher.view
    if world.clock.now < max(world.nemesis.calm_at, world.network.late_until):
        return "a fault has only just ended"
    for node in world.nodes.values():
        if node.plane is None or node.plane.is_stopping:
            return f"{node} is down"
        if any(child.settled_revision != view.revision for child in node.plane.children):
            return f"{node} has not acted on revision {view.revision}"
        if any(shard.storage.full for shard in node.plane.shards):
            return f"{node} takes its disk for full"
        if node.id not in view.nodes or not view.nodes[node.id].alive:
            return f"{node} counts as dead"
        if view.nodes[node.id].disk_full:
            return f"{node} counts as full"
        if view.nodes[node.id].drained:
            return f"{node} is drained"
    if plan := world.watcher.state.running_plan:
        return f"the {plan.goal} does not end"
    for partition in view.partitions.values():
        if partition.leader is None or len(partition.isr) < len(partition.replicas):
            return f"it stays at {partition}"
        if partition.id in world.watcher.state.notes:
            return f"it stays at {world.watcher.state.notes[partition.id]}"
        committed = len(world.watcher.committed[partition.id])
        for node_id, replica in _replicas(world, partition).items():
            if not (replica.leader or replica.follower):
                return f"node {node_id} neither leads nor follows {partition}"
            if replica.log.end_offset != committed:
                return f"node {node_id} does not end at offset {committed} of {partition}"
    return None


def unsettled(world):
    """A follower hears of a commit late, so its high watermark trails for as long as writes go on.

    Call this on a cluster that has recovered.
    """
    for partition in world.watcher.view.partitions.values():
        for node_id, replica in _replicas(world, partition).items():
            if replica.log.high_watermark != replica.log.end_offset:
                return f"node {node_id} does not know all of {partition} to be committed"
    return None


def play_operator(world):
    """The last replica that may lead stays put when it is damaged, to keep the bytes.

    If no peer can patch it, the way out is to move its folder away. The coordinator then compares
    the logs of the last full ISR.
    """
    view = world.watcher.view
    for partition in view.partitions.values():
        notes = world.watcher.state.notes.get(partition.id)
        node = world.nodes.get(partition.leader or (notes and notes.offline))
        if node is None or node.plane is None or partition.has_successor(node.id):
            continue
        shard = node.plane.shards[view.shard_of(partition, node.id)]
        replica = shard.host.replicas.get(partition.id)
        if replica and isinstance(replica.fault, LogDamaged) and _is_past_patching(world, replica):
            world.clock.note("operator", "takes partition %d off %s", partition.id.number, node)
            world.coverage["damaged logs removed by an operator"] += 1
            world.losses.note_loss(node, [partition])
            node.kill()
            salvage = ROOT.with_name(f"salvage-{next(world.serial_numbers)}")
            node.disk.rename(partition_folder(ROOT, partition.id), salvage)
            node.start()


def _is_past_patching(world, replica):
    """No excuse for a committed batch that a peer still keeps, with one exception: a log that does
    not open takes back only the very same bytes, which a peer may have compacted."""
    damage, partition, watcher = replica.fault, replica.state, world.watcher
    if not is_patchable(damage) or damage.offset >= len(watcher.committed[partition.id]):
        return True
    if replica.log is None and watcher.view.topics[partition.id.topic_id].config.compacts:
        return True
    logs = (watcher.log_of(partition, node_id) for node_id in partition.replicas)
    return (
        sum(log is not None and log.base_offset <= damage.offset < log.end_offset for log in logs)
        < 2
    )


def compare_replicas(world):
    """They hold the same bytes and know the same producers, unless damage lies unread in one.

    Each replica compacts at its own pace, so those of a compacted topic need only give one table.
    """
    view = world.watcher.view
    for partition in view.partitions.values():
        logs = _intact_logs(world, partition)
        if view.topics[partition.id.topic_id].config.compacts:
            tables = map(_table, stored_records(world, partition).values())
            if len(set(tables)) > 1:
                raise Violation(f"the replicas of {partition} differ in their latest records")
        else:
            start = max((log.start_offset for log in logs.values()), default=0)
            if len({_batches(log, start) for log in logs.values()}) > 1:
                raise Violation(f"the replicas of {partition} differ in their bytes")
        producers = {node_id: _producers(log) for node_id, log in logs.items()}
        if len(set(producers.values())) > 1:
            raise Violation(f"the replicas of {partition} differ in their producers: {producers}")


def stored_records(world, partition):
    """By node, the records on its disk that no transaction has aborted."""
    return {
        node_id: list(RecordCursor(_batches(log, 0, committed=True), "", partition.id.number, 0))
        for node_id, log in _intact_logs(world, partition).items()
    }


def _table(records):
    latest = {record.key: record for record in records}
    return frozenset((key, r.offset, r.value) for key, r in latest.items() if r.value is not None)


def _intact_logs(world, partition):
    return {
        node_id: replica.log
        for node_id, replica in _replicas(world, partition).items()
        if not world.losses.is_damaged(partition.id, node_id)
    }


def _replicas(world, partition):
    view = world.watcher.view
    shards = {
        n: world.nodes[n].plane.shards[view.shard_of(partition, n)] for n in partition.replicas
    }
    return {node_id: shard.host.replicas.get(partition.id) for node_id, shard in shards.items()}


def _batches(log, offset, *, committed=False):
    parts = []
    while read := log.plan_read(offset, log.end_offset, _READ_BYTES, committed=committed):
        buffer = bytearray(read.size)
        length, offset = read.into(buffer, True)
        read.close()
        parts.append(buffer[:length])
    return b"".join(parts)


def _producers(log):
    return tuple(
        (producer_id, state.epoch, state.batches[:MAX_BATCHES_IN_FLIGHT])
        for producer_id, state in sorted(log.producers.snapshot().items())
    )
