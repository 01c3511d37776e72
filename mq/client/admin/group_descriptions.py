"""What `Admin` tells about consumer groups."""

from dataclasses import dataclass

from mq.protocol.groups import GroupKind
from mq.protocol.groups import GroupSummary as GroupSummary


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
    """The record that the owner is retrying, or has had in hand for more than a second."""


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
