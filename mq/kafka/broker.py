"""What every handler works with: the cluster as this node knows it, and the ways to ask it."""

from collections import Counter
from collections.abc import Callable

from mq.auth.authorizer import Authorizer, Rights
from mq.kafka.call import ApiCall
from mq.kafka.coordinator_client import CoordinatorClient
from mq.kafka.shard_client import ShardClient
from mq.process.supervision import KafkaSpec
from mq.protocol.errors import NotLeader, UnknownTopic
from mq.protocol.metadata import MetadataDelta, PartitionId, Topic
from mq.protocol.view import View
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop


class Broker:
    def __init__(self, spec: KafkaSpec, loop: Loop) -> None:
        key = read_cluster_key(spec.key_file)
        self.spec = spec
        self.node_id = spec.node_id
        self.loop = loop
        self.view = View()
        self.guard = Authorizer(self.view, secured=key is not None)
        self.shards = ShardClient(loop, spec.rings)
        self.coordinators = CoordinatorClient(loop, spec.node_id, self.guard, key)
        self.refusals: Counter[str] = Counter()
        """The batches that were refused on arrival, by the error's name."""

        self._followers: list[Callable[[MetadataDelta], object]] = []

    def apply(self, change: MetadataDelta) -> None:
        self.view.apply(change)
        for follower in self._followers:
            follower(change)
        self.coordinators.follow()

    def on_change(self, callback: Callable[[MetadataDelta], object]) -> None:
        """Call back each time that the view has applied a change."""
        self._followers.append(callback)

    def rights(self, call: ApiCall) -> Rights:
        return self.guard.rights_of(call.connection.client)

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
