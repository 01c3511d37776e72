"""Sees everything, and asserts what must hold at every moment.

A record is committed once a leader's high watermark has passed it. Its offset and leader epoch
name it, and with it all the records before it, so logs are compared without being read.
"""

import zlib

import msgspec

from mq.coordinator.cluster.state import ClusterState, MetadataEntry
from mq.coordinator.store.contract import HEAD_KEY
from mq.protocol.moves import PlanState
from mq.protocol.replication import ShardId
from tests.simulation.moments import Moment
from tests.simulation.shape import MOST_PARTITIONS

_ENTRY = msgspec.json.Decoder(MetadataEntry)
_LENGTH_BYTES = 4
_ROUNDING_MS = 5


class Watcher:
    def __init__(self, world):
        self.state = ClusterState()
        """What the store holds."""

        self.view = self.state.view
        self.committed = {}
        """For each partition, the leader epoch of each committed record."""

        self.retained_from = dict.fromkeys(range(MOST_PARTITIONS), 0)
        """By partition number, the highest start that retention has given a log."""

        self._world = world
        self._first_stored = {}
        """For each partition and offset, when a log first reached past it."""

        self._seen = {}
        """By shard and partition: the log last open there, its high watermark and its end."""

    def log_of(self, partition, node_id):
        """The log that the node last had open for a partition, even if it has since stopped."""
        shard = ShardId(node_id, self.view.shard_of(partition, node_id))
        seen = self._seen.get((shard, partition.id))
        return seen and seen[0]

    def partitions_of(self, topic):
        topic_id = self.view.topic_ids.get(topic)
        return [each for each in self.view.partitions.values() if each.id.topic_id == topic_id]

    def forget(self, partition_id, node_id):
        for number in range(self._world.shape.shards):
            self._seen.pop((ShardId(node_id, number), partition_id), None)

    def holds_all(self, partition, node_id):
        committed, log = self.committed[partition.id], self.log_of(partition, node_id)
        return not committed or (log is not None and _holds(log, committed[-1], len(committed)))

    def store_written(self, writes):
        for key, chunk in writes.items():
            if not key.startswith(HEAD_KEY) and chunk is not None:
                entry = _ENTRY.decode(zlib.decompress(chunk[_LENGTH_BYTES:]))
                if entry.change.revision > self.view.revision:
                    self._apply(entry)

    def inspect(self, shard):
        """Call before a shard's effects are carried out."""
        for partition_id in self.committed:
            replica = shard.host.replicas.get(partition_id)
            if replica is None or (log := replica.log) is None:
                continue
            if self._world.shape.retention:
                self._check_expiry(shard, log)
                number = partition_id.number
                self.retained_from[number] = max(self.retained_from[number], log.start_offset)
            key, now = (shard.id, partition_id), (log, log.high_watermark, log.end_offset)
            before = self._seen.get(key)
            if now != before:
                self._seen[key] = now
                self._log_changed(shard, replica, before)

    def _apply(self, entry):
        world, before = self._world, dict(self.view.partitions)
        has_grown = any(
            topic.growths != self.view.topics.get(topic.id, topic).growths
            for topic in entry.change.topics
        )
        self.state.apply(entry)
        if entry.plan and entry.plan.state is not PlanState.RUNNING and entry.plan.moves:
            world.coverage[f"plans {entry.plan.state}"] += 1
        if entry.terms and self.state.running_plan:
            world.coverage["takeovers during a plan"] += 1
        world.coverage["nodes removed"] += len(entry.change.removed_nodes)
        for loss in entry.losses:
            world.coverage["warnings of possible loss"] += 1
            if not world.losses.has_harmed(loss.election.leader):
                world.breach(f"the coordinator warns of a loss for no reason: {loss}")
        for partition in entry.change.partitions:
            world.clock.note("store", "%s", partition)
            self.committed.setdefault(partition.id, [])
            self._check_candidates(partition)
            if old := before.get(partition.id):
                self._check_drains(old, partition)
                elected = partition.leader not in (None, old.leader)
                world.coverage["elections"] += elected
                world.coverage["elections by comparing logs"] += elected and not old.may_lead(
                    partition.leader
                )
                world.coverage["ISR changes"] += partition.isr != old.isr
                world.nemesis.stored(old, partition)
        if has_grown:
            for workload in world.workloads:
                for delay in (0, 0.004, 0.02, 0.1):
                    world.clock.after(delay, workload.hurry)
            world.nemesis.reached(Moment.GROWING, None)

    def _log_changed(self, shard, replica, before):
        log, committed = replica.log, self.committed[replica.state.id]
        is_same = before is not None and before[0] is log
        was_cut = is_same and log.end_offset < before[2]
        self._world.coverage["truncations"] += was_cut
        self._world.clock.note(
            shard,
            "%s/%d: high watermark %d, end %d",
            self.view.topics[log.id.topic_id].name,
            log.id.number,
            log.high_watermark,
            log.end_offset,
        )
        if is_same and not was_cut and log.high_watermark == before[1]:
            return
        shared = min(log.high_watermark, len(committed))
        if shared and not _holds(log, committed[shared - 1], shared):
            self._world.breach(f"{shard} has other records below {shared} than were committed")
        if log.high_watermark > shared and replica.leader is None:
            self._world.breach(f"{shard} takes offset {shared} for committed, and no leader did")
        committed += (_epoch_at(log, offset) for offset in range(shared, log.high_watermark))
        self._check_candidates(self.view.partitions[log.id])

    def _check_expiry(self, shard, log):
        """Where a client deletes records, a start says nothing about their age."""
        world, stored = self._world, self._first_stored.setdefault(log.id, [])
        stored += [world.clock.now] * (log.end_offset - len(stored))
        if world.shape.retention == ("retention.ms", "1500") and (start := log.start_offset):
            age_ms = (world.clock.now - stored[start - 1]) * 1000
            if age_ms < log.config.retention_ms - _ROUNDING_MS:
                world.breach(f"{shard} let offset {start - 1} expire after {age_ms:.0f} ms")

    def _check_drains(self, old, new):
        nodes = self.view.nodes
        if any(not nodes[n].takes_replicas for n in new.replicas if n not in old.replicas):
            self._world.breach(f"a node that takes no replicas has joined {new}")
        if new.leader and (leader := nodes[new.leader]).drained:
            rivals = (nodes[n] for n in new.isr if not nodes[n].drained)
            if any(leader.disk_full or not rival.disk_full for rival in rivals):
                self._world.breach(f"a drained node leads {new}")

    def _check_candidates(self, partition):
        """Every replica that may lead holds every committed record."""
        for node_id in partition.isr + partition.eligible:
            if self.holds_all(partition, node_id):
                continue
            if not self._world.losses.is_unreported(partition.id, node_id):
                end = len(self.committed[partition.id])
                text = f"node {node_id} lacks committed records below {end} of {partition}"
                self._world.breach(text, partition, node_id)


def _holds(log, epoch, end_offset):
    found = log.end_of_epoch(epoch)
    return found.epoch == epoch and found.end_offset >= end_offset


def _epoch_at(log, offset):
    epoch = log.last_epoch
    while (earlier := log.end_of_epoch(epoch - 1)).end_offset > offset:
        epoch = earlier.epoch
    return epoch
