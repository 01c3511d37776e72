"""What the coordinator knows about a cluster, and the changes by which nodes learn it."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, structs

from mq.protocol.principals import Principal
from mq.protocol.settings import TopicConfig

INTERNAL_PREFIX = "__"
DEFAULT_REPLICAS = 3


def is_internal(topic_name: str) -> bool:
    """Whether the topic is the coordinator's own. Users may only read it."""
    return topic_name.startswith(INTERNAL_PREFIX)


class PartitionId(NamedTuple):
    topic_id: int
    number: int


class Node(Struct, frozen=True, omit_defaults=True):
    id: int
    epoch: int
    """Rises each time the node's router and shards start."""

    alive: bool
    address: str
    coordinator_address: str
    shard_addresses: tuple[str, ...]
    rack: str | None = None
    drained: bool = False
    """For maintenance: it leads only what no other node can, and gets no new replica."""

    removing: bool = False
    """Its replicas are moving off, and then it will be forgotten."""

    kafka_address: str | None = None
    disk_full: bool = False
    """It leads only what no node with room can, and no write waits for it if others suffice."""

    @property
    def takes_replicas(self) -> bool:
        return self.alive and not self.drained and not self.removing

    def shard_for(self, slot: int) -> int:
        """The shard to which a replica is pinned."""
        return slot % len(self.shard_addresses)


def usual_replica_count(nodes: Iterable[Node]) -> int:
    return max(1, min(DEFAULT_REPLICAS, sum(not node.removing for node in nodes)))


class Growth(NamedTuple):
    """One rise in a topic's number of partitions, which moves keys between them."""

    partitions_before: int
    leader_epoch: int
    """The same revision gave every partition this epoch, above any that one had. So the batches
    of lower epochs were placed for `partitions_before` or fewer, and the others for more."""


class Topic(Struct, frozen=True, omit_defaults=True):
    id: int
    """Random, below 2**53, and never reused: a topic made again under one name is another."""

    name: str
    partition_count: int
    config: TopicConfig
    growths: tuple[Growth, ...] = ()
    """The oldest first. Release 0.1.0 recorded none."""

    fills_up: bool = False
    """It got the default number of replicas in a small cluster, and gains more as nodes join."""

    is_about_to_grow: bool = False
    """Its leaders take no new writes, until the coordinator stores the growth or gives it up."""

    @property
    def internal(self) -> bool:
        return is_internal(self.name)


class Deletion(NamedTuple):
    """The records below an offset were deleted on request, of those up to a leader epoch.

    Later ones are not meant, even if a loss of records has given them lower offsets.
    """

    offset: int
    leader_epoch: int


class Cut(NamedTuple):
    """An election that may have lost committed records, and where its leader's log ended."""

    revision: int
    offset: int


class Partition(Struct, frozen=True, omit_defaults=True):
    id: PartitionId
    version: int
    """Rises with every change to this record. ISR proposals compare and swap on it."""

    replicas: tuple[int, ...]
    """Node ids, the preferred leader first."""

    slots: tuple[int, ...]
    """One for each replica: it lives on shard `slot % shard count`, whatever that count is."""

    leader: int | None
    leader_epoch: int
    """Rises whenever the leader changes, leaves or restarts, a replica is dropped, or the topic
    grows."""

    isr: tuple[int, ...]
    min_isr: int
    eligible: tuple[int, ...] = ()
    """Out of the ISR, but left it below `min_isr`: they hold every committed record."""

    last_full_isr: tuple[int, ...] = ()
    """While the ISR is below `min_isr`, its members when it last was not."""

    newcomers: tuple[int, ...] = ()
    """During a move, the replicas that it has added."""

    throttle: int | None = None
    """The bytes a second that a node may spend on filling newcomers, this partition's included."""

    early_acks: tuple[int, ...] = ()
    """The nodes that, as leaders, may have acknowledged records before the ISR had them. Each stays
    until a later leader has committed all of its log, or a possible loss is stored."""

    deletion: Deletion | None = None
    """The last that was answered, or is about to be. Every leader begins by applying it."""

    cuts: tuple[Cut, ...] = ()
    """The latest few, in rising order of both fields."""

    created: int = 0
    """The revision that added it, if that is known."""

    @property
    def origin(self) -> tuple[int, ...]:
        """The replicas from before any move that is under way."""
        return tuple([node_id for node_id in self.replicas if node_id not in self.newcomers])

    @property
    def catching_up(self) -> tuple[int, ...]:
        return tuple([node_id for node_id in self.newcomers if node_id not in self.isr])

    def slot_of(self, node_id: int) -> int:
        return self.slots[self.replicas.index(node_id)]

    def may_lead(self, node_id: int) -> bool:
        return node_id in self.isr or node_id in self.eligible

    def has_successor(self, node_id: int) -> bool:
        """Whether a replica other than this node's may lead."""
        return any(other != node_id for other in self.isr + self.eligible)


class MetadataDelta(Struct, frozen=True, omit_defaults=True):
    """The records that differ between two revisions of the cluster's metadata."""

    cluster_id: str
    base: int | None
    """The revision that this follows, or `None` for a snapshot, which replaces everything."""

    revision: int
    coordinator: int
    """The node whose coordinator is active."""

    coordinator_epoch: int
    nodes: tuple[Node, ...] = ()
    topics: tuple[Topic, ...] = ()
    partitions: tuple[Partition, ...] = ()
    deleted_topics: tuple[int, ...] = ()
    """A node deletes files only for a topic listed here, never because a topic is absent.
    Snapshots repeat the latest deletions, for nodes that were away."""

    term_id: int = 0
    """Drawn at each takeover. A store that is restored uses revisions again, but not this."""

    principals: tuple[Principal, ...] = ()
    """Each replaces the one of its name."""

    removed_nodes: tuple[int, ...] = ()
    """None of them has a replica any more."""


class ReplicaLabel(Struct, frozen=True):
    """What a partition's folder says about itself, so that a lost store can be rebuilt."""

    topic: Topic
    number: int
    replicas: tuple[int, ...]
    min_isr: int
    cluster_id: str
    revision: int
    """One at which the rest was true. Of two labels that disagree, the later is right."""

    def agrees_with(self, other: "ReplicaLabel") -> bool:
        """A label is not written again merely because the revision has moved on."""
        return self == structs.replace(other, revision=self.revision)
