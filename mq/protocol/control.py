"""The base of the requests that travel as JSON, and those about metadata, offsets and topics.

Each request is safe to repeat. Its `type` field is the `tag` that its class states, and unknown
fields are ignored, so a later release can add some.
"""

from functools import cache
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from mq.protocol.errors import Failure
from mq.protocol.limits import MAX_TRANSACTION_EPOCH, MAX_TRANSACTION_ROUND
from mq.protocol.metadata import Growth, PartitionId
from mq.protocol.settings import TopicConfig
from mq.protocol.wire import Buffer, decode_json

Reply = TypeVar("Reply")
TopicId = Annotated[int, Meta(ge=1, lt=1 << 53)]
Offset = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Placement = tuple[tuple[int, ...], ...]
"""The nodes of each new partition, its leader first. Without one the coordinator chooses."""

Throttle = Annotated[int, Meta(ge=1, lt=1 << 53)]
"""The bytes a second that each node may send, and receive, to fill new replicas."""


class Request(Struct, Generic[Reply], frozen=True):
    """A request whose reply is a `Reply`."""

    def decode_reply(self, body: Buffer) -> Reply:
        reply: Reply = decode_json(body, _reply_decoder(type(self)))
        return reply


@cache
def _reply_decoder(request_type: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(get_args(request_type.__orig_bases__[0])[0])


class Done(Struct, frozen=True):
    pass


# Metadata.


class NodeInfo(Struct, frozen=True):
    """A registered node."""

    id: int
    epoch: int
    """When this rises the node has restarted, and has forgotten the requests it held."""

    address: str
    alive: bool
    shards: int
    rack: str | None
    drained: bool = False
    removing: bool = False
    kafka_address: str | None = None
    """Where it serves Kafka clients, if it does."""

    disk_full: bool = False
    """It is down to its reserve of disk space, and takes no records."""


class PartitionInfo(Struct, frozen=True, omit_defaults=True):
    leader: int | None
    shard: int | None
    """The route to the partition on its leader."""

    leader_epoch: int
    replicas: tuple[int, ...]
    isr: tuple[int, ...]
    min_isr: int
    awaited: tuple[int, ...]
    """With no leader: the nodes whose return the election waits for."""

    newcomers: tuple[int, ...] = ()


class TopicInfo(Struct, frozen=True):
    id: int
    name: str
    config: TopicConfig
    partitions: tuple[PartitionInfo, ...]
    growths: tuple[Growth, ...] = ()


class Metadata(Struct, frozen=True):
    cluster_id: str
    revision: int
    """A node that is cut off answers from what it last heard: trust the highest revision."""

    answered_by: int
    coordinator: int
    coordinator_epoch: int
    nodes: tuple[NodeInfo, ...]
    topics: tuple[TopicInfo, ...]
    """Those asked for that exist, and that the sender may see."""

    principal: str | None = None
    """The name of the sender's key, on a secured cluster."""

    id_space: int | None = None
    """The upper bits that the sender's producer ids must have there."""

    denied: tuple[str, ...] = ()
    """The names asked for on which the sender has no right, whether or not they exist."""

    unreadable: tuple[str, ...] = ()
    """If all were asked for: those of `topics` that the sender may see, but not read."""


class GetMetadata(Request[Metadata], frozen=True, tag="GetMetadata"):
    topics: tuple[str, ...] | None = None
    """`None` asks for all."""


# Partitions.


class OpenTransaction(Struct, frozen=True):
    producer_id: int
    producer_epoch: int
    first_offset: int
    round: int = 0
    """The lowest that it can have."""


class Boundary(NamedTuple):
    """Where a partition's records from before a growth end."""

    leader_epoch: int
    """The growth's."""

    offset: int


class Offsets(Struct, frozen=True, tag="Offsets"):
    start: int
    end: int
    """The high watermark."""

    stable: int
    """The last stable offset, which is the end for a reader of committed records."""

    size_bytes: int
    at_time: int | None = None
    """The first offset with a timestamp at or after the one asked for, or else `end`."""

    transactions: tuple[OpenTransaction, ...] = ()
    """If asked for: the oldest first, up to `MAX_LISTED_TRANSACTIONS`."""

    record_at_time: tuple[int, int] | None = None
    """The timestamp and leader epoch of the record at `at_time`, if there is one."""

    start_if_changed: int | None = None
    """Where retention would begin the partition, with the changes that were asked about."""

    leader_epoch: int = 0
    start_epoch: int = 0
    """The leader epoch of the record at `start`."""

    epoch_end: tuple[int, int] | None = None
    """The largest leader epoch not above the one asked for, and the offset where it ends.
    `None` for an epoch that has not begun."""

    boundaries: tuple[Boundary, ...] = ()
    """Those that no clean election can move, the oldest first. Of several at one offset only the
    last is listed."""

    has_kafka_clients: bool = False
    """Whether any has written or read the topic on this shard since the shard started."""


class NoOffsets(Struct, frozen=True, tag="NoOffsets"):
    failure: Failure


class ListOffsets(Request[tuple[Offsets | NoOffsets, ...]], frozen=True, tag="ListOffsets"):
    partitions: tuple[PartitionId, ...]
    timestamp_ms: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    with_transactions: bool = False
    leader_epoch: Annotated[int, Meta(ge=0)] | None = None
    changes: dict[str, str | None] | None = None
    """Settings as for `AlterTopic`, whose effect is asked for in place of a time."""


class DeleteRecords(Request[tuple[int | Failure, ...]], frozen=True, tag="DeleteRecords"):
    """Delete each partition's records below an offset, or with `None` below its high watermark.

    The reply has each partition's start, once no restart or clean election can lower it again.
    """

    below: Annotated[tuple[tuple[PartitionId, Offset | None], ...], Meta(min_length=1)]


class AddPartitionsOnLeader(Request[tuple[Failure | None, ...]], frozen=True, tag="Enrol"):
    """The coordinator lets a producer's transaction of this epoch and round write to partitions.

    It has stored them as part of the transaction first, so each is sure to get a marker. A leader
    keeps this in memory only, and answers `NotEnrolled` to a first batch if it has forgotten.
    The reply has an entry for each partition: `None`, or why it was not added.
    """

    coordinator_epoch: int
    producer_id: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
    producer_epoch: Annotated[int, Meta(ge=0, le=MAX_TRANSACTION_EPOCH)]
    partitions: tuple[PartitionId, ...]
    round: Annotated[int, Meta(ge=0, le=MAX_TRANSACTION_ROUND)] = 0


# Topics and elections. The reply comes once every live node has applied the change.


class CreateTopic(Request[Done], frozen=True, tag="CreateTopic"):
    id: TopicId
    """Drawn at random by the client, so that a repeat differs from a second topic of the name."""

    name: str
    partitions: int
    replicas: int | None
    config: dict[str, str | None]
    placement: Placement | None = None
    dry_run: bool = False


class DeleteTopic(Request[Done], frozen=True, tag="DeleteTopic"):
    id: TopicId


class AlterTopic(Request[Done], frozen=True, tag="AlterTopic"):
    id: TopicId
    config: dict[str, str | None]
    add_policies: tuple[str, ...] = ()
    drop_policies: tuple[str, ...] = ()
    """Both edit `cleanup.policy` as it stands at that moment."""

    dry_run: bool = False


class AddPartitions(Request[Done], frozen=True, tag="AddPartitions"):
    id: TopicId
    total: int
    placement: Placement | None = None
    dry_run: bool = False


class MoveReplicas(Request[Done], frozen=True, tag="MoveReplicas"):
    """Give a partition these replicas: new ones catch up and join before old ones are dropped."""

    partition: PartitionId
    replicas: tuple[int, ...]
    throttle: Throttle | None = None


class Election(Struct, frozen=True):
    """The choice of a partition's leader."""

    topic: str
    partition: int
    leader: int


class ElectAcceptingLoss(Request[tuple[Election, ...]], frozen=True, tag="ElectAcceptingLoss"):
    """Give leaderless partitions the best live replica, though it may lack acknowledged records."""

    partitions: tuple[PartitionId, ...]


class PossibleLoss(Struct, frozen=True):
    """An election that may have dropped acknowledged records."""

    election: Election
    timestamp_ms: int
    cause: str
    acknowledged: bool = False
    """Until an operator has taken note of it, the cluster does not count as healthy."""


class AcknowledgeLosses(Request[Done], frozen=True, tag="AcknowledgeLosses"):
    """Take note of the possible losses up to this time."""

    through_ms: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class CoordinatorStatus(Struct, frozen=True):
    """The state of the coordinator's store, and the elections that may have lost records."""

    store: str
    store_error: str | None
    possible_losses: tuple[PossibleLoss, ...]
    group_error: str | None = None
    transaction_error: str | None = None
    """What every request about groups, or about transactions, is refused with at present."""


class DescribeCoordinator(Request[CoordinatorStatus], frozen=True, tag="DescribeCoordinator"):
    pass


CoordinatorRequest = (
    CreateTopic
    | DeleteTopic
    | AlterTopic
    | AddPartitions
    | MoveReplicas
    | ElectAcceptingLoss
    | AcknowledgeLosses
    | DescribeCoordinator
)
