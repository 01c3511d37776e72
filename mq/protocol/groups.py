"""The control requests of consumer groups, which the active coordinator answers.

A member sends `JoinGroup`, then keeps one `GroupHeartbeat` open at all times, commits with
`CommitOffsets`, and ends with `LeaveGroup`. Every request may be repeated unchanged, at this
coordinator or its successor, and one that arrives late does no harm. A reply shows only what is
durable. Any request can fail with a retriable `Unavailable`, and may have taken effect even so.

A member's requests have two more errors:

- `PartitionsLost`: it is not in the group, and the text says why. It owns nothing any more, and
  may join again under a new member id.
- `Fenced`: another process has its instance id, or waits for it. It must return no more records,
  say so with `LeaveGroup`, and not join again.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from mq.protocol.control import Done, Request
from mq.protocol.errors import InvalidConfig
from mq.protocol.metadata import PartitionId

MAX_NAME_LENGTH = 249
MAX_GROUPS = 10_000
MAX_GROUP_MEMBERS = 1000
MAX_MEMBERS = 10_000
"""In all groups together."""

MAX_MEMBER_TOPICS = 1000
MAX_GROUP_SUBSCRIPTIONS = 20_000
"""The topics of each member of a group, added up."""

MAX_OFFSETS = 1_000_000
"""The partitions of each group, added up. Past it, no group takes on another topic."""

MAX_METADATA_BYTES = 4096
MAX_GROUP_METADATA_BYTES = 4 << 20
MAX_CLUSTER_METADATA_BYTES = 256 << 20
MAX_STUCK_RECORDS = 100
SESSION_TIMEOUT_MS = (1000, 30 * 60_000)
MAX_POLL_INTERVAL_MS = (100, 24 * 3_600_000)
"""Each is the lowest and the highest value allowed."""

MAX_HEARTBEAT_WAIT_MS = 5000
BLANK_GROUP_RETENTION_MS = 10 * 60_000
"""For a group with neither members nor topics. Console consumers make a new one for each run."""

RESUMED_AFTER_MS = 10 * 60_000
"""A group that is started again at this age, or used after so long a pause, is never dropped."""

MAX_DROPPED_GROUPS = 100_000
"""How many of the groups that were dropped to make room are told so if they return."""

REPLAY_GROUP_PREFIX = "mq.dlq.replay:"
"""These groups record which dead letters were replayed, so they last as long as their topics."""

Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
LeaderEpoch = Annotated[int, Meta(ge=0, lt=1 << 31)]
MemberId = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]

GroupKind = Literal["native", "kafka"]
"""Which clients a group's members use, or last used. Kafka's are in
`mq.protocol.classic_groups`."""

Phase = Literal["joining", "syncing", "stable"]


def check_name(name: str, of: str) -> None:
    """For the name `of` a "group", an "instance" or a "member"."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise InvalidConfig(
            f"{name[:80]!r} is not a valid {of} name. Use 1 to {MAX_NAME_LENGTH} printable "
            "characters, with no space at either end."
        )


class MemberIdentity(Struct, frozen=True, omit_defaults=True):
    """Who a member is, the same in all its requests."""

    group: str
    member_id: MemberId
    """Drawn at random for each membership. Once that has ended, the id is refused."""

    instance_id: str | None = None
    """Makes the member static: its partitions outlast its process, for one session timeout."""


class CommittedOffset(Struct, frozen=True, array_like=True):
    """A committed offset."""

    offset: Number
    """The next one to read."""

    leader_epoch: LeaderEpoch | None = None
    """Of the batch before `offset`, if known."""

    metadata: str = ""
    """The client's own, up to `MAX_METADATA_BYTES` as UTF-8."""


# What a member hears.


class PartitionOwnership(Struct, frozen=True, omit_defaults=True):
    """A member's ownership of one partition, from when it is assigned until it is given up."""

    partition: PartitionId
    number: int
    """Goes with each commit. If it changes for a partition that the member holds, an operator has
    skipped a record: drop what was read and not committed, and go on from `committed`."""

    committed: CommittedOffset | None = None
    """Where a new ownership begins. Ignore it for one that the member has already."""

    added_later: bool = False
    """The partition came after the group began on its topic, or the topic after the member
    subscribed. With nothing committed, read it from its beginning."""

    abandoned: bool = False
    """An earlier owner never let go: it expired, stalled, or was replaced without leaving. This
    stays, from owner to owner, until a commit says `recovered`."""


class Assignment(Struct, frozen=True, tag="Assignment"):
    """All that the member may read.

    To give up a partition that is no longer listed: stop reading it, commit under its old ownership
    number, wait for that reply, and only then name this version as `released`. Until then nobody
    else gets the partition, and it does not come back. A deleted topic's partitions drop out in the
    same way, but their commits are refused.
    """

    version: int
    """Above 0. Ignore an assignment unless this is the highest yet. A new coordinator sends the
    same partitions once more under a higher version."""

    ownerships: tuple[PartitionOwnership, ...] = field(name="grants")
    topic_names: dict[int, str]
    """By id, for the topics of the owned partitions."""

    awaited: int
    """How many more partitions the member gets once their owners have let go."""


class Unchanged(Struct, frozen=True, tag="Unchanged"):
    """The heartbeat was heard. Send the next."""


class InstanceInUse(Struct, frozen=True, tag="InstanceInUse"):
    """To take over the instance, join again with `replaces=member_id`.

    That fences the member. The reply stays the same for as long as the member may be returning
    records from `poll`: until it leaves, or its session runs out.

    A process that has been a member before takes over only from its own former member ids. Any
    other is its successor, so it counts as fenced.
    """

    member_id: str


class CommitResult(Struct, frozen=True):
    refused: tuple[PartitionId, ...] = ()
    """Not owned under the number given. The others are durable, or a later commit is."""

    deleted: tuple[PartitionId, ...] = ()
    """Those of the refused whose topic is gone, if a native member asked."""


# What a member sends.


class JoinGroup(Request[Assignment | InstanceInUse], frozen=True, tag="JoinGroup"):
    """Makes the group if need be. The reply does not wait for other members to let go.

    `GroupInUse` while Kafka clients are its members.
    """

    sender: MemberIdentity
    name: str
    """For operators: a host and a process id, say."""

    topics: tuple[str, ...]
    """One that does not exist is assigned when it does."""

    session_timeout_ms: int
    """The member is removed this long after the last of its requests arrived."""

    max_poll_interval_ms: int
    """It is also removed if it takes this plus the session timeout to give up a partition."""

    replaces: MemberId | None = None
    """From `InstanceInUse`. The second step keeps the late request of a dead process from fencing
    its successor. The new member has the same partitions under new ownership numbers."""

    is_dead: bool = False
    """The sender knows for certain that the process which it `replaces` has ended."""

    pattern: str | None = None
    """The one that matched the topics. A topic is new if no member with it has named it yet."""


class PatternMatches(Struct, frozen=True):
    """The topics that a member's pattern matches now."""

    pattern: str
    topics: tuple[str, ...]


class StuckRecord(Struct, frozen=True, array_like=True):
    """A record that the member has been working on or retrying for a while."""

    partition: PartitionId
    ownership_number: Number
    offset: Number


class GroupHeartbeat(
    Request[Assignment | Unchanged], frozen=True, tag="GroupHeartbeat", omit_defaults=True
):
    """A long poll, answered as soon as there is an assignment above `seen`.

    Otherwise `Unchanged` comes after `wait_ms`, a third of the session timeout or
    `MAX_HEARTBEAT_WAIT_MS`, whichever is least, or when a later heartbeat takes its place. So to
    report `released`, send another at once; follow only the newest one's reply with the next.
    """

    sender: MemberIdentity
    sequence: Number
    """Rises with each new heartbeat of the member."""

    seen: Number
    """The highest version received."""

    released: Number
    """The highest version such that the member has given up all that it does not list."""

    wait_ms: Number = MAX_HEARTBEAT_WAIT_MS
    stuck: Annotated[tuple[StuckRecord, ...], Meta(max_length=MAX_STUCK_RECORDS)] = ()
    """What `SkipRecord` may pass, besides committed offsets. Each heartbeat replaces the list."""

    matches: PatternMatches | None = None
    """Replaces the member's topics. Each coordinator is told, since a late one may precede it."""


class Commit(Struct, frozen=True, array_like=True):
    partition: PartitionId
    ownership_number: Number
    committed: CommittedOffset
    """It may lie before the one stored."""

    recovered: bool = False
    """Clears `PartitionOwnership.abandoned`."""


class CommitOffsets(Request[CommitResult], frozen=True, tag="CommitOffsets"):
    """Like any control request it has at most 1 MiB: 10,000 commits without metadata fit."""

    sender: MemberIdentity
    sequence: Number
    """Rises with each new request of this kind, and stays in a repeat. For each partition the
    highest wins, whatever the order of arrival."""

    commits: tuple[Commit, ...]


class GrowthProgress(Struct, frozen=True, array_like=True):
    """A member has finished a partition's records from before the growth at `leader_epoch`."""

    partition: PartitionId
    ownership_number: Number
    leader_epoch: LeaderEpoch
    has_ended: bool = False
    """Its owner reads no further, because of `until`."""


class GroupGrowthProgress(Struct, frozen=True):
    epochs: dict[int, tuple[int, ...]]
    """By topic id and partition number, as in `GrowthProgress`. 0 where nothing is known."""

    ended: tuple[PartitionId, ...]


class ShareGrowthProgress(Request[GroupGrowthProgress], frozen=True, tag="SharePassed"):
    """Report the member's own partitions, and get the whole group's for some of its topics.

    The coordinator keeps this in memory, so tell it again for each version of the assignment.
    """

    sender: MemberIdentity
    passed: tuple[GrowthProgress, ...]
    topic_ids: tuple[int, ...]


class LeaveGroup(Request[Done], frozen=True, tag="LeaveGroup"):
    """Ends the membership, even one whose `JoinGroup` is unanswered. Commit first.

    It succeeds for a member that is gone already. A static member that is `closed` keeps its
    partitions for a successor, until its session runs out.
    """

    sender: MemberIdentity
    reason: Literal["closed", "stalled", "unsure"] = "closed"
    """`stalled`: it is past its `max_poll_interval`, and its partitions count as abandoned.
    `unsure`: it does not know whether a transaction moved its offsets, and will join again."""


# What an administrator sends. A group that does not exist is `UnknownGroup`.


class GroupSummary(Struct, frozen=True):
    """A group, without its offsets."""

    name: str
    kind: GroupKind
    members: int
    topics: tuple[str, ...]
    """Those that exist, and that it reads or has offsets for."""

    protocol_type: str = "consumer"
    """What Kafka calls its members. Those of Kafka Connect, for one, are `connect`."""

    phase: Phase = "stable"
    """Only Kafka clients stop to be assigned anew."""


class ListGroups(Request[tuple[GroupSummary, ...]], frozen=True, tag="ListGroups"):
    """Sorted by name."""


class Payloads(Struct, frozen=True):
    """What a Kafka client and its group's leader have told each other."""

    subscription: bytes
    assignment: bytes


class MemberInfo(Struct, frozen=True, omit_defaults=True):
    member_id: str
    instance_id: str | None
    name: str
    topics: tuple[str, ...]
    away: bool
    """A static member that has closed, and whose partitions wait for its successor."""

    host: str | None = None
    """Where a Kafka client connects from. Its `name` is its client id."""

    payloads: Payloads | None = None


class GenerationInfo(Struct, frozen=True):
    """Where a group of Kafka clients stands."""

    number: int
    phase: Phase
    protocol_type: str
    protocol: str | None


class ProgressInfo(Struct, frozen=True, omit_defaults=True):
    partition: PartitionId
    committed: CommittedOffset | None = None
    owner: str | None = None
    """A member id."""

    moving: bool = False
    """The owner has been asked to give it up."""

    stuck_at: int | None = None
    abandoned: bool = False


class GroupInfo(Struct, frozen=True):
    name: str
    kind: GroupKind
    token: int
    """Changes when the group is made, gains its first member, loses its last, or is sought."""

    members: tuple[MemberInfo, ...]
    partitions: tuple[ProgressInfo, ...]
    """Those with an owner or an offset, in order of id."""

    topic_names: dict[int, str]
    generation: GenerationInfo | None = None


class DescribeGroup(Request[GroupInfo], frozen=True, tag="DescribeGroup", omit_defaults=True):
    group: str
    with_payloads: bool = False
    """They may name any topic, so this needs the right to join the group."""


class DeleteGroup(Request[Done], frozen=True, tag="DeleteGroup"):
    """Describe the group first. If it is gone by now, that is success.

    `GroupInUse` if it has members, whom the text names, or if its token has changed.
    """

    group: str
    token: Number


class SeekGroup(Request[Done], frozen=True, tag="SeekGroup"):
    """Store offsets for a group without members. Refused like `DeleteGroup`."""

    group: str
    token: Number | None
    """`None` makes a group that does not exist."""

    next_token: Number
    """Drawn at random. It becomes the group's token, by which a repeat is known."""

    offsets: tuple[tuple[PartitionId, Number], ...]


class SkipRecord(Request[Done], frozen=True, tag="SkipRecord"):
    """Commit `offset + 1`, and have the owner, if there is one, go on from there.

    `InvalidConfig` unless `offset` is the committed offset, or one beyond it at which the owner
    says that it is stuck. `GroupInUse` while Kafka clients are members, since none would hear.
    """

    group: str
    partition: PartitionId
    offset: Annotated[int, Meta(ge=0, lt=(1 << 63) - 1)]


class SkipLost(Request[Done], frozen=True, tag="SkipLost"):
    """Commit each of these where the committed offset is lower, as `SkipRecord` does."""

    group: str
    offsets: tuple[tuple[PartitionId, CommittedOffset], ...] = field(name="bookmarks")


MemberRequest = JoinGroup | GroupHeartbeat | CommitOffsets | ShareGrowthProgress | LeaveGroup
GroupAdminRequest = ListGroups | DescribeGroup | DeleteGroup | SeekGroup | SkipRecord | SkipLost
GroupRequest = MemberRequest | GroupAdminRequest
