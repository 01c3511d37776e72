"""What `Admin` tells about topics, groups and the cluster."""

from dataclasses import dataclass, field

from mq.protocol.control import NodeInfo
from mq.protocol.groups import GroupKind
from mq.protocol.settings import SettingValue


@dataclass(frozen=True)
class PartitionDescription:
    """The offsets and the size are `None` while the partition has no leader."""

    partition: int
    leader: int | None
    replicas: list[int]
    isr: list[int]
    min_isr: int
    awaited: list[int]
    """With no leader: the nodes whose return the election waits for."""

    start_offset: int | None
    end_offset: int | None
    """One past the last record that consumers can read."""

    size_bytes: int | None
    newcomers: list[int] = field(default_factory=list)
    """During a move: the replicas that it has added."""

    boundaries: dict[int, int] = field(default_factory=dict)
    """For each number of partitions that the topic has had before, where the records from that
    time end. Empty while the partition has no leader."""


@dataclass(frozen=True)
class TopicDescription:
    """A topic's settings and partitions."""

    name: str
    config: dict[str, SettingValue | None]
    """Every setting by its name, defaults included."""

    partitions: list[PartitionDescription]
    has_kafka_clients: bool = False
    """Whether any has written or read it at one of its leaders, since that node started."""


@dataclass(frozen=True)
class AlterationPreview:
    """What a change to a topic's settings would do."""

    config: dict[str, SettingValue | None]
    """Every setting by its name, as it would be."""

    removed_records: int
    """The stored records that retention would take at once, or that compaction would drop."""

    exact: bool
    """Otherwise not all could be read, and `removed_records` is an upper limit."""

    uncounted: list[int]
    """The partitions that may lose records too, and whose leaders could not say."""


@dataclass(frozen=True)
class ClusterDescription:
    """The nodes, and where every partition is."""

    id: str
    nodes: list[NodeInfo]
    coordinator: int
    """The node whose coordinator is active."""

    topics: list[TopicDescription]
    """Leaders and replicas only: `Admin.describe_topic` has the offsets and sizes."""


@dataclass(frozen=True)
class MemberDescription:
    """One consumer in a group."""

    id: str
    name: str
    """Its host and process id, or a Kafka client's id and address."""

    instance_id: str | None
    topics: list[str]
    away: bool
    """A static member that has closed, and whose partitions wait for its successor."""


@dataclass(frozen=True)
class PartitionProgress:
    """The end and the lag are `None` while the partition has no leader."""

    topic: str
    partition: int
    committed: int | None
    end_offset: int | None
    lag: int | None
    """The offsets from the committed one, or from the partition's start, to its end."""

    lag_seconds: float | None
    """The age of the first record that is not committed, by its timestamp."""

    member: str | None
    """The `id` of its owner."""

    moving: bool
    """The owner has been asked to give it up."""

    stuck_at: int | None
    """The record that the owner is retrying, or has been handling for more than a second."""


@dataclass(frozen=True)
class GroupDescription:
    """A group's members, and how far it has come in each partition."""

    name: str
    kind: GroupKind
    """Which clients its members use, or last used."""

    members: list[MemberDescription]
    partitions: list[PartitionProgress]
    """The worst lag first."""


@dataclass(frozen=True)
class OffsetChange:
    """A group's offset in one partition, before and after a seek."""

    topic: str
    partition: int
    before: int | None
    after: int
