"""The control requests that the Kafka listener sends for a transactional producer of Kafka's.

Such a classic producer knows no ticket's number. It keeps one epoch for many transactions, so a
request is about whichever is open when it arrives. Each may be repeated until it is answered.
Besides a retriable `Unavailable`, any of them can fail with:

- `Fenced`: the epoch is over, since the id was taken or a transaction was aborted for the producer.
- `TransactionAborted`: the transactional id has expired.
- `StaleConnection`: it may be late, and so belong to an earlier transaction.
"""

from typing import Annotated

from msgspec import Meta, Struct

from mq.protocol.classic_groups import ClassicMemberIdentity
from mq.protocol.control import Done, Request
from mq.protocol.groups import CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import Ended, PartitionsAdded

Partitions = Annotated[tuple[PartitionId, ...], Meta(min_length=1)]
ConnectedAt = float | None
"""When the listener accepted the client's connection, on its machine's monotonic clock."""


class ProducerIdAndEpoch(Struct, frozen=True, array_like=True):
    producer_id: int
    epoch: int


class InitClassic(Request[Ended], frozen=True, tag="InitClassic"):
    """Abort the open transaction and begin an epoch, which the reply's `next` holds."""

    transactional_id: str
    timeout_ms: int
    identity: ProducerIdAndEpoch | None = None
    """With the one that it has, a producer asks for the next, and fences no other (KIP-360)."""

    id_space: int | None = None
    """That of the sender's principal. The coordinator fills it in, whatever was sent."""

    connected_at: ConnectedAt = None


class AddPartitionsClassic(Request[PartitionsAdded], frozen=True, tag="EnrolClassic"):
    """Add partitions to the transaction, and open one if need be."""

    transactional_id: str
    identity: ProducerIdAndEpoch
    partitions: Partitions
    connected_at: ConnectedAt = None


class AddPartitionsAgain(Request[PartitionsAdded], frozen=True, tag="EnrolAgain"):
    """Tell leaders that have forgotten. `NotEnrolled` unless the open transaction has these."""

    transactional_id: str
    identity: ProducerIdAndEpoch
    partitions: Partitions


class AddGroupToTransaction(Request[Done], frozen=True, tag="EnrolGroup"):
    """Add a group to the transaction, and open one if need be."""

    transactional_id: str
    identity: ProducerIdAndEpoch
    group: str
    connected_at: ConnectedAt = None


class StageOffsets(Request[Done], frozen=True, tag="StageOffsets"):
    """Store offsets that are pending until the transaction ends (KIP-447).

    `NotEnrolled` unless it has the group. The reply to a sender that may not commit is as in
    `mq.protocol.classic_groups`, except that `InstanceFenced` tells of its instance id.
    """

    transactional_id: str
    identity: ProducerIdAndEpoch
    sender: ClassicMemberIdentity
    offsets: tuple[tuple[PartitionId, CommittedOffset], ...]
    connected_at: ConnectedAt = None


class EndClassic(Request[Ended], frozen=True, tag="EndClassic"):
    """Decide the open transaction. With none open, the outcome is that of the epoch's last."""

    transactional_id: str
    identity: ProducerIdAndEpoch
    commit: bool
    connected_at: ConnectedAt = None


ClientRequest = (
    InitClassic | AddPartitionsClassic | AddGroupToTransaction | StageOffsets | EndClassic
)
"""Each stands for a request of the client's. `AddPartitionsAgain` is the listener's own."""

ClassicTransactionRequest = ClientRequest | AddPartitionsAgain
