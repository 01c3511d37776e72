"""A process's copy of the cluster's metadata, kept by applying changes in order."""

from mq.protocol.metadata import MetadataDelta, Node, Partition, PartitionId, Topic
from mq.protocol.principals import Principal

REMEMBERED_DELETIONS = 10_000
"""A node that misses more topic deletions than this keeps the older topics' files."""


class View:
    def __init__(self) -> None:
        self.cluster_id = ""
        self.revision = 0
        self.coordinator = 0
        self.coordinator_epoch = 0
        self.term_id = 0
        self.nodes: dict[int, Node] = {}
        self.topics: dict[int, Topic] = {}
        self.topic_ids: dict[str, int] = {}
        self.partitions: dict[PartitionId, Partition] = {}
        self.principals: dict[str, Principal] = {}
        self.key_names: dict[str, str] = {}
        """The principal that each allowed public key stands for."""

        self.deleted_topics: dict[int, None] = {}
        """An ordered set, the oldest first."""

    def apply(self, change: MetadataDelta) -> None:
        if change.base is None:
            for records in (self.nodes, self.topics, self.topic_ids, self.partitions):
                records.clear()
            self.principals.clear()
            self.key_names.clear()
        else:
            assert change.base == self.revision, f"{change.base} does not follow {self.revision}"
        self.cluster_id = change.cluster_id
        self.revision = change.revision
        self.coordinator = change.coordinator
        self.coordinator_epoch = change.coordinator_epoch
        self.term_id = change.term_id
        for topic_id in change.deleted_topics:
            self._delete_topic(topic_id)
        for node_id in change.removed_nodes:
            del self.nodes[node_id]
        self.nodes.update((node.id, node) for node in change.nodes)
        self.topics.update((topic.id, topic) for topic in change.topics)
        self.topic_ids.update((topic.name, topic.id) for topic in change.topics)
        self.partitions.update((partition.id, partition) for partition in change.partitions)
        for principal in change.principals:
            self._replace_principal(principal)

    def snapshot(self) -> MetadataDelta:
        return MetadataDelta(
            self.cluster_id,
            base=None,
            revision=self.revision,
            coordinator=self.coordinator,
            coordinator_epoch=self.coordinator_epoch,
            nodes=tuple(self.nodes.values()),
            topics=tuple(self.topics.values()),
            partitions=tuple(self.partitions.values()),
            deleted_topics=tuple(self.deleted_topics),
            term_id=self.term_id,
            principals=tuple(self.principals.values()),
        )

    def partitions_of(self, topic: Topic) -> list[Partition]:
        numbers = range(topic.partition_count)
        return [self.partitions[PartitionId(topic.id, number)] for number in numbers]

    def shard_of(self, partition: Partition, node_id: int) -> int:
        """The shard that holds a node's replica of the partition."""
        return self.nodes[node_id].shard_for(partition.slot_of(node_id))

    def name_of(self, partition: PartitionId) -> str:
        """A partition as messages name it."""
        topic = self.topics.get(partition.topic_id)
        return f"{topic.name if topic else partition.topic_id}/{partition.number}"

    def _replace_principal(self, principal: Principal) -> None:
        if old := self.principals.pop(principal.name, None):
            for key in old.keys:
                del self.key_names[key]
        if principal.exists:
            self.principals[principal.name] = principal
            self.key_names.update(dict.fromkeys(principal.keys, principal.name))

    def _delete_topic(self, topic_id: int) -> None:
        if topic := self.topics.pop(topic_id, None):
            del self.topic_ids[topic.name]
            for partition in self.partitions_of(topic):
                del self.partitions[partition.id]
        self.deleted_topics[topic_id] = None
        if len(self.deleted_topics) > REMEMBERED_DELETIONS:
            del self.deleted_topics[next(iter(self.deleted_topics))]
