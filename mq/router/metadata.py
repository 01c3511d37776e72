"""Tells clients where everything is, from the node's view and with no help from the coordinator."""

import msgspec

from mq.auth.authorizer import Authorizer
from mq.protocol.control import GetMetadata, Metadata, NodeInfo, PartitionInfo, TopicInfo
from mq.protocol.errors import Unavailable
from mq.protocol.metadata import MetadataDelta, Node, Partition
from mq.protocol.view import View
from mq.router.tally import ClusterCounter


class RouterMetadata:
    def __init__(self, node_id: int, *, secured: bool = False) -> None:
        self._node_id = node_id
        self.view = View()
        self.tally = ClusterCounter(self.view)
        self.guard = Authorizer(self.view, secured=secured)
        self._described: dict[int, TopicInfo] = {}

    def apply(self, change: MetadataDelta) -> None:
        self.tally.foresee(change)
        self.view.apply(change)
        self._described.clear()

    def answer(self, request: GetMetadata, client: bytes = b"") -> bytes:
        names = request.topics
        view = self.view
        if not view.revision:
            raise Unavailable(f"Node {self._node_id} has not joined its cluster yet. See its log.")
        wanted = view.topic_ids.keys() if names is None else view.topic_ids.keys() & set(names)
        rights, secured = self.guard.rights_of(client), self.guard.secured
        asked = (wanted if names is None else names) if rights.limited else ()
        hidden = {name for name in asked if not rights.allows("see", "topic", name)}
        listed = wanted - hidden if names is None and rights.limited else ()
        metadata = Metadata(
            view.cluster_id,
            view.revision,
            answered_by=self._node_id,
            coordinator=view.coordinator,
            coordinator_epoch=view.coordinator_epoch,
            nodes=tuple(_describe_node(node) for _, node in sorted(view.nodes.items())),
            topics=tuple(
                self._describe_topic(view.topic_ids[name]) for name in sorted(wanted - hidden)
            ),
            principal=rights.principal.name if secured else None,
            id_space=rights.principal.id_space if secured else None,
            denied=() if names is None else tuple(sorted(hidden)),
            unreadable=tuple(sorted(n for n in listed if not rights.allows("read", "topic", n))),
        )
        return msgspec.json.encode(metadata)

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
