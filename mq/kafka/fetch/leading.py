"""Whether this node may answer a reader about a partition, and which shard then does."""

from typing import NamedTuple

from kio.schema.errors import ErrorCode

from mq.auth.authorizer import Rights
from mq.kafka.broker import Broker
from mq.kafka.error_codes import KafkaError
from mq.protocol.apis import Access
from mq.protocol.metadata import PartitionId


class LocalLeader(NamedTuple):
    partition: PartitionId
    leader_epoch: int
    shard: int


def find_local_leader(
    broker: Broker, rights: Rights, need: Access, topic: str, number: int, leader_epoch: int
) -> LocalLeader:
    """Raises an `Error` if it may not. A reader that names no epoch (KIP-320) gives -1."""
    rights.require(need, "topic", topic)
    partition = PartitionId(broker.topic(topic).id, number)
    state = broker.view.partitions.get(partition)
    if state and 0 <= leader_epoch < state.leader_epoch:
        raise KafkaError(ErrorCode.fenced_leader_epoch, "The partition has a later leader epoch.")
    if state and leader_epoch > state.leader_epoch:
        raise KafkaError(ErrorCode.unknown_leader_epoch, "The node has yet to hear of that epoch.")
    shard = broker.shard_leading(partition)
    return LocalLeader(partition, broker.view.partitions[partition].leader_epoch, shard)
