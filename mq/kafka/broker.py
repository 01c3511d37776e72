"""What every handler works with: the cluster as this node knows it, and the ways to ask it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kio.schema.errors import ErrorCode

from mq.auth.authorizer import Authorizer, Rights
from mq.kafka.call import ApiCall
from mq.kafka.coordinator_client import CoordinatorClient
from mq.kafka.error_codes import KafkaError, code_of
from mq.kafka.shard_client import ShardClient
from mq.process.supervision import KafkaSpec
from mq.protocol.apis import Access
from mq.protocol.errors import Error, NotLeader, Unauthorized, UnknownTopic
from mq.protocol.metadata import MetadataDelta, PartitionId, Topic
from mq.protocol.principals import Right
from mq.protocol.view import View
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop

NamedPartition = tuple[str, int]
"""A topic's name and a partition's number."""


class LocalLeader(NamedTuple):
    partition: PartitionId
    leader_epoch: int
    shard: int


class Broker:
    def __init__(self, spec: KafkaSpec, loop: Loop) -> None:
        key = read_cluster_key(spec.key_file)
        self.spec = spec
        self.node_id = spec.node_id
        self.loop = loop
        self.view = View()
        self.authorizer = Authorizer(self.view, secured=key is not None)
        self.shards = ShardClient(loop, spec.rings)
        self.coordinator = CoordinatorClient(loop, spec.node_id, self.authorizer, key)
        self.refusals: Counter[str] = Counter()
        """The batches that were refused on arrival, by the error's name."""

        self._on_change: list[Callable[[MetadataDelta], object]] = []

    def apply(self, change: MetadataDelta) -> None:
        self.view.apply(change)
        for callback in self._on_change:
            callback(change)
        self.coordinator.on_view_change()

    def on_change(self, callback: Callable[[MetadataDelta], object]) -> None:
        """Call back each time that the view has applied a change."""
        self._on_change.append(callback)

    def rights(self, call: ApiCall) -> Rights:
        return self.authorizer.rights_of(call.connection.client)

    def topic(self, name: str) -> Topic:
        if (topic_id := self.view.topic_ids.get(name)) is None:
            raise UnknownTopic(f"There is no topic {name[:250]!r}.")
        return self.view.topics[topic_id]

    def shard_leading(self, partition: PartitionId) -> int:
        if (state := self.view.partitions.get(partition)) is None:
            raise UnknownTopic(f"There is no partition {self.view.name_of(partition)}.")
        if state.leader != self.node_id:
            raise NotLeader(f"Node {self.node_id} does not lead {self.view.name_of(partition)}.")
        return self.view.shard_of(state, self.node_id)

    async def resolve_partitions(
        self, call: ApiCall, right: Right, topics: Iterable[tuple[str, Sequence[int]]]
    ) -> tuple[dict[NamedPartition, PartitionId], dict[NamedPartition, ErrorCode]]:
        """The named partitions on which the client has the right, and a code for each other."""
        partitions: dict[NamedPartition, PartitionId] = {}
        codes: dict[NamedPartition, ErrorCode] = {}
        async for name, numbers in call.pacer.over(topics):
            try:
                self.rights(call).require(right, "topic", name)
                topic = self.topic(name)
                if topic.internal and right != "read":
                    raise Unauthorized("You can read an internal topic but not write it.")
            except Error as error:
                codes |= dict.fromkeys([(name, number) for number in numbers], code_of(error))
                continue
            async for number in call.pacer.over(numbers):
                if 0 <= number < topic.partition_count:
                    partitions[name, number] = PartitionId(topic.id, number)
                else:
                    codes[name, number] = ErrorCode.unknown_topic_or_partition
        return partitions, codes

    def local_leader(
        self, rights: Rights, need: Access, topic: str, number: int, leader_epoch: int
    ) -> LocalLeader:
        """Raises unless this node may serve the reader. One with no epoch (KIP-320) gives -1."""
        rights.require(need, "topic", topic)
        partition = PartitionId(self.topic(topic).id, number)
        state = self.view.partitions.get(partition)
        if state and 0 <= leader_epoch < state.leader_epoch:
            raise KafkaError(
                ErrorCode.fenced_leader_epoch, "The partition has a later leader epoch."
            )
        if state and leader_epoch > state.leader_epoch:
            raise KafkaError(
                ErrorCode.unknown_leader_epoch, "The node has yet to hear of that epoch."
            )
        shard = self.shard_leading(partition)
        return LocalLeader(partition, self.view.partitions[partition].leader_epoch, shard)
