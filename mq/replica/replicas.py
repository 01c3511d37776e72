"""The set of replicas that the metadata pins to this shard."""

from mq.protocol.errors import Error, NotLeader
from mq.protocol.metadata import MetadataDelta, PartitionId
from mq.replica.context import ShardContext
from mq.replica.leader import Leader
from mq.replica.partition import Replica, not_leader


class HostedReplicas:
    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self._replicas: dict[PartitionId, Replica] = {}
        self._opening: list[Replica] = []
        self._orphans = context.storage.stored() if context.me.number == 0 else []
        """Folders that no replica here holds, but that this shard deletes once that is decided.
        Shard 0 takes on all that are found at start-up."""

        self._found_at_start: set[PartitionId] | None = set(context.storage.stored())
        """Kept until the first metadata, whose replicas should all have had a folder."""

        self.get = self._replicas.get

    @property
    def settled(self) -> bool:
        """Whether every log is open, and every dropped one out of another shard's way."""
        while self._opening and not self._opening[-1].opening:
            self._opening.pop()
        return not (self._opening or self._context.storage.moving_folders)

    def held(self) -> list[Replica]:
        return list(self._replicas.values())

    def leader(self, partition: PartitionId) -> Leader | None:
        replica = self._replicas.get(partition)
        return replica.leader if replica else None

    def refusal(self, partition: PartitionId) -> Error:
        """Why this shard does not serve the partition as its caller believes."""
        if replica := self._replicas.get(partition):
            return replica.refusal()
        if state := self._context.view.partitions.get(partition):
            return not_leader(self._context, state)
        return NotLeader(f"Node {self._context.me.node} does not know the partition.")

    def apply(self, change: MetadataDelta) -> None:
        """Act on a change that the view has taken in."""
        view = self._context.view
        affected = {state.id: None for state in change.partitions}
        topic_ids = {topic.id for topic in change.topics}.union(change.deleted_topics)
        # A follower that caught up while its node counted as dead may join once that is alive.
        if change.base is None or any(node.alive for node in change.nodes):
            affected.update(dict.fromkeys(self._replicas))
        elif topic_ids:
            affected.update((held, None) for held in self._replicas if held.topic_id in topic_ids)
        for partition in affected:
            self._place(partition)
        self._found_at_start = None
        orphans, self._orphans = self._orphans, []
        for partition in orphans:
            if self._is_dropped(partition):
                self._context.storage.delete(partition)
            elif partition not in view.partitions:
                self._orphans.append(partition)

    def close(self) -> None:
        for replica in self._replicas.values():
            replica.close()

    def _place(self, partition: PartitionId) -> None:
        view, me = self._context.view, self._context.me
        state = view.partitions.get(partition)
        replica = self._replicas.get(partition)
        if state and me.node in state.replicas and view.shard_of(state, me.node) == me.number:
            topic = view.topics[partition.topic_id]
            if replica:
                replica.update(state, topic)
            else:
                missing = self._found_at_start is not None and partition not in self._found_at_start
                replica = self._replicas[partition] = Replica(self._context, state, topic, missing)
                self._opening.append(replica)
        elif replica:
            self._replicas.pop(partition).close()
            self._orphans.append(partition)

    def _is_dropped(self, partition: PartitionId) -> bool:
        """Whether the cluster has decided that this node shall not keep the partition.

        A partition that the metadata merely lacks is no such decision, and keeps its files.
        """
        view = self._context.view
        if state := view.partitions.get(partition):
            return self._context.me.node not in state.replicas
        return partition.topic_id in view.deleted_topics
