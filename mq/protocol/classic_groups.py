"""The control requests of Kafka's classic groups, which the Kafka listener sends for its clients.

The coordinator runs the rebalances, and one member, the leader, assigns the work. Subscriptions
and assignments are the clients' own bytes. A reply shows only what is durable. Besides a retriable
`Unavailable`, a member's request can fail with:

- `PartitionsLost`: it is not in the group. It may join again, without a member id.
- `StaleGeneration`: the group has gone on without it.
- `Rebalancing`: it is to join again.
- `Fenced`: another process has its instance id.
"""

from typing import Annotated

from msgspec import Meta, Struct

from mq.protocol.control import Done, Request
from mq.protocol.errors import Failure
from mq.protocol.groups import MAX_GROUP_MEMBERS, MAX_NAME_LENGTH, CommitResult, CommittedOffset
from mq.protocol.metadata import PartitionId

CONSUMER_PROTOCOL = "consumer"
"""The protocol type of consumers and of Kafka Streams, whose payloads name topics."""

MAX_PROTOCOLS = 16
MAX_SUBSCRIPTION_BYTES = 512 << 10
"""Of all the protocols that one member offers."""

MAX_GROUP_SUBSCRIPTION_BYTES = 4 << 20
MAX_ASSIGNMENT_BYTES = 640 << 10
"""Of a whole group. As base64, beside the ids of a full group, it fits a control request."""

MAX_PAYLOAD_BYTES = 256 << 20
"""The subscriptions and assignments of all groups."""

Text = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class ClassicMemberIdentity(Struct, frozen=True, omit_defaults=True):
    """Who sends a request. A client that commits without being a member gives only the group."""

    group: str
    generation: int | None = None
    member_id: str | None = None
    instance_id: str | None = None


class GroupProtocol(Struct, frozen=True, array_like=True):
    """A way to assign work, such as `range`, and what the leader needs to know for it."""

    name: Text
    subscription: bytes


class JoinedMember(Struct, frozen=True, array_like=True):
    member_id: str
    instance_id: str | None
    subscription: bytes


class Joined(Struct, frozen=True, tag="Joined"):
    member_id: str
    generation: int
    protocol: str
    leader_id: str
    peers: tuple[JoinedMember, ...] = ()
    """For the leader: every member, itself included."""

    predecessor_id: str | None = None
    """A static leader has restarted, and the assignment that it made under this id stands."""


class IdOffered(Struct, frozen=True, tag="IdOffered"):
    """Nothing is stored. Join again under this id (KIP-394)."""

    member_id: str


class Waiting(Struct, frozen=True, tag="Waiting"):
    """Other members have yet to act. Ask again at once, under this id.

    It comes as often as a native heartbeat's reply, so a member that waits shows that it lives.
    """

    member_id: str


class SyncResult(Struct, frozen=True, tag="Share"):
    assignment: bytes


class JoinClassic(Request[Joined | IdOffered | Waiting], frozen=True, tag="JoinClassic"):
    """Makes the group if need be. `ProtocolMismatch` if its members cannot work with this one."""

    sender: ClassicMemberIdentity
    client_id: Text
    host: Text
    protocol_type: Text
    protocols: tuple[GroupProtocol, ...]
    """The most wanted first."""

    session_timeout_ms: int
    rebalance_timeout_ms: int
    """How long the group waits for a member to join again, and then to ask for its assignment."""

    takes_offer: bool = True
    """Whether the client understands `IdOffered`."""


class SyncClassic(Request[SyncResult | Waiting], frozen=True, tag="SyncClassic"):
    sender: ClassicMemberIdentity
    assignments: tuple[tuple[str, bytes], ...] = ()
    """From the leader, by member id."""


class ClassicHeartbeat(Request[Done], frozen=True, tag="ClassicHeartbeat"):
    sender: ClassicMemberIdentity


class LeaveClassic(Request[tuple[Failure | None, ...]], frozen=True, tag="LeaveClassic"):
    """The reply has an entry for each member: `None`, or why it was not removed."""

    group: str
    members: Annotated[
        tuple[tuple[str | None, str | None], ...], Meta(max_length=MAX_GROUP_MEMBERS)
    ]
    """Member id and instance id. An administrator may give the second alone."""


Offsets = tuple[tuple[PartitionId, CommittedOffset | None], ...]
"""`None` stands for no offset."""


class CommitClassic(Request[CommitResult], frozen=True, tag="CommitClassic"):
    """Partitions that do not exist are `refused`. Of two commits, the later to arrive wins."""

    sender: ClassicMemberIdentity
    offsets: Offsets


class FetchedOffsets(Struct, frozen=True):
    offsets: Offsets
    """Those that the group has."""

    unstable: tuple[PartitionId, ...] = ()
    """A transaction may yet change their offsets."""


class FetchOffsets(Request[FetchedOffsets], frozen=True, tag="FetchOffsets"):
    """For a group of either kind. One that does not exist has none."""

    group: str
    partitions: tuple[PartitionId, ...] | None = None
    """`None` asks for all."""


class DeleteOffsets(Request[CommitResult], frozen=True, tag="DeleteOffsets"):
    """For a group of either kind. Partitions of a topic that a member reads are `refused`.

    `GroupInUse` if there is a member whose topics are unknown.
    """

    group: str
    partitions: tuple[PartitionId, ...]


ClassicMemberRequest = JoinClassic | SyncClassic | ClassicHeartbeat | CommitClassic
ClassicRequest = ClassicMemberRequest | LeaveClassic | FetchOffsets | DeleteOffsets
