"""Tells clients where everything is, from the node's view and with no help from the coordinator."""

from mq.auth.authorizer import Rights
from mq.protocol.control import GetMetadata, Metadata, NodeInfo, PartitionInfo, TopicInfo
from mq.protocol.errors import Unavailable
from mq.protocol.metadata import MetadataDelta, Node, Partition
from mq.protocol.view import View


class RouterMetadata:
    def __init__(self, node_id: int) -> None:
        self._node_id = node_id
        self.view = View()
        self._described: dict[int, TopicInfo] = {}

    def apply(self, change: MetadataDelta) -> None:
        self.view.apply(change)
        self._described.clear()

    def describe(self, request: GetMetadata, rights: Rights | None = None) -> Metadata:
        """`rights` are the sender's, on a secured cluster."""
        names, view = request.topics, self.view
        if not view.revision:
            raise Unavailable(f"Node {self._node_id} has not joined its cluster yet. See its log.")
        shown = set(view.topic_ids) if names is None else view.topic_ids.keys() & set(names)
        denied: set[str] = set()
        unreadable: set[str] = set()
        if rights and rights.limited:
            if names is None:
                shown = {name for name in shown if rights.sees("topic", name)}
                unreadable = {name for name in shown if not rights.allows("read", "topic", name)}
            else:
                denied = {name for name in names if not rights.sees("topic", name)}
        return Metadata(
            view.cluster_id,
            view.revision,
            answered_by=self._node_id,
            coordinator=view.coordinator,
            coordinator_epoch=view.coordinator_epoch,
            nodes=tuple(_describe_node(node) for _, node in sorted(view.nodes.items())),
            topics=tuple(
                self._describe_topic(view.topic_ids[name]) for name in sorted(shown - denied)
            ),
            principal=rights.principal.name if rights else None,
            id_space=rights.principal.id_space if rights else None,
            denied=tuple(sorted(denied)),
            unreadable=tuple(sorted(unreadable)),
        )

    def _describe_topic(self, topic_id: int) -> TopicInfo:
        if topic_id not in self._described:
            topic = self.view.topics[topic_id]
            partitions = tuple(map(self._describe_partition, self.view.partitions_of(topic)))
            self._described[topic_id] = TopicInfo(
                topic.id, topic.name, topic.config, partitions, topic.growths
            )
        return self._described[topic_id]

    def _describe_partition(self, state: Partition) -> PartitionInfo:
        leader = state.leader
        return PartitionInfo(
            leader,
            shard=None if leader is None else self.view.shard_of(state, leader),
            leader_epoch=state.leader_epoch,
            replicas=state.replicas,
            isr=state.isr,
            min_isr=state.min_isr,
            awaited=(state.isr + state.eligible or state.last_full_isr) if leader is None else (),
            newcomers=state.newcomers,
        )


def _describe_node(node: Node) -> NodeInfo:
    return NodeInfo(
        node.id,
        node.epoch,
        node.address,
        node.alive,
        len(node.shard_addresses),
        node.rack,
        node.drained,
        node.removing,
        node.kafka_address,
        node.disk_full,
    )
