"""What a rebuild needs to know of one stopped node's data folder. It holds no records."""

import msgspec
from msgspec import Struct

from mq.log.formats import Format
from mq.log.leader_epochs import LeaderEpochCache
from mq.protocol.metadata import Node, PartitionId, ReplicaLabel


class LogExtent(Struct, frozen=True):
    """How far a log goes once its node has started."""

    epochs: LeaderEpochCache
    end_offset: int
    high_watermark: int
    deleted_below: int


class ReplicaInventory(Struct, frozen=True, omit_defaults=True):
    id: PartitionId
    label: ReplicaLabel | None
    reach: LogExtent | None
    """`None` if the log does not open."""

    is_partial: bool = False
    """It was repaired, or is being copied again, so it may lack what it once reported having."""


class Inventory(Struct, frozen=True):
    cluster_id: str
    node_id: int
    folder_id: str
    incarnation: int
    revision: int
    """The latest that the node saw. The next three are as of then."""

    coordinator_epoch: int
    nodes: tuple[Node, ...]
    deleted_topics: tuple[int, ...]
    copies: tuple[ReplicaInventory, ...]


INVENTORY = Format("inventory", msgspec.json.Decoder(Inventory))
