"""The control requests of transactions, which the active coordinator answers.

A producer sends `InitProducer` once. For each transaction it sends `AddPartitionsToTransaction`
before its first batch to a partition, and `EndTransaction` once every batch is acknowledged. Every
request may be repeated unchanged, at this coordinator or its successor, and one that arrives late
does no harm.

`Fenced` says that another producer has taken the transactional id.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from mq.protocol.control import Request
from mq.protocol.groups import Commit, MemberId, MemberIdentity, Number
from mq.protocol.metadata import PartitionId

MAX_TRANSACTIONAL_IDS = 100_000
MAX_OPEN_TRANSACTIONS = 10_000
MAX_TRANSACTION_PARTITIONS = 10_000
MAX_ADDED_PARTITIONS = 1_000_000
"""The partitions and offsets of all unfinished transactions together."""

MAX_OFFSETS_BYTES = 700_000
"""The offsets of one transaction as JSON: about 10,000 without metadata."""

TRANSACTION_TIMEOUT_MS = (100, 15 * 60_000)
"""The lowest and the highest value allowed."""

IDLE_ID_RETENTION_MS = 7 * 86_400_000
MAX_LISTED = 1000
MAX_LISTED_PARTITIONS = 100

TransactionResult = Literal["committed", "aborted", "unknown"]


class TransactionTicket(Struct, frozen=True, tag="Ticket", omit_defaults=True):
    """The identity of one transaction: a higher epoch or round than the last's, or a new id."""

    number: int
    """Rises with every ticket of the cluster."""

    producer_id: int
    epoch: int
    round: int = 0
    """How many transactions the epoch has had. Only a classic producer's has several."""


class TransactionRef(Struct, frozen=True):
    """Which transaction a request is about."""

    transactional_id: str
    owner: MemberId
    number: Number


class IdInUse(Struct, frozen=True, tag="IdInUse"):
    """Nothing happened. To take the id, ask again with `replaces=owner`."""

    owner: str


class InitProducer(Request[TransactionTicket | IdInUse], frozen=True, tag="InitProducer"):
    """Take a transactional id: its last owner is fenced, and its open transaction aborted."""

    transactional_id: str
    owner: MemberId
    """Drawn at random by the producer."""

    timeout_ms: int
    """A transaction is aborted this long after its first partition was added."""

    replaces: MemberId | None = None
    """The second step keeps the late request of a dead process from fencing its successor."""

    id_space: int | None = None
    """That of the sender's principal. The coordinator fills it in, whatever was sent."""


class PartitionsAdded(Struct, frozen=True):
    missed: tuple[PartitionId, ...] = ()
    """Their leaders have not heard of it. Ask again for these."""


class AddPartitionsToTransaction(Request[PartitionsAdded], frozen=True, tag="EnrolPartitions"):
    """Add partitions to a transaction, which the first such request opens.

    `TransactionAborted` if it has ended: `EndTransaction` then gets the next ticket.
    """

    claim: TransactionRef
    partitions: Annotated[tuple[PartitionId, ...], Meta(min_length=1)]


class GroupOffsets(Struct, frozen=True):
    sender: MemberIdentity
    commits: tuple[Commit, ...]


class Ended(Struct, frozen=True):
    outcome: TransactionResult
    """It is durable. `unknown` if a later transaction has committed, or the id has expired."""

    cause: str = ""
    """Why it was aborted."""

    next: TransactionTicket | None = None
    """Without one, the id is no longer this owner's."""

    finished: bool = True
    """Whether readers see the outcome everywhere. Until then no next transaction can begin."""


class EndTransaction(Request[Ended], frozen=True, tag="EndTransaction"):
    """Decide a transaction, unless it is decided, and tell its outcome.

    A commit becomes an abort unless the sender of `offsets` still owns every partition in them.
    The `maybe_written` of a `Fenced` says that the transaction may have been committed.
    """

    claim: TransactionRef
    commit: bool
    offsets: GroupOffsets | None = None


class TransactionDescription(Struct, frozen=True):
    """A transaction that has not finished."""

    transactional_id: str
    number: int
    state: Literal["open", "committing", "aborting"]
    age_seconds: float
    timeout_seconds: float
    partition_count: int
    """In how many partitions it may hold back readers of committed records."""

    partitions: tuple[tuple[str, int], ...]
    """The first 100 of those, as `(topic, partition)`."""


class ListTransactions(
    Request[tuple[TransactionDescription, ...]], frozen=True, tag="ListTransactions"
):
    """The unfinished ones, the oldest first, up to `MAX_LISTED`."""

    transactional_id: str | None = None


class AbortTransaction(Request[Ended], frozen=True, tag="AbortTransaction"):
    """As `EndTransaction`, for an operator. The producer keeps its id."""

    transactional_id: str
    number: Number


TransactionRequest = (
    InitProducer | AddPartitionsToTransaction | EndTransaction | ListTransactions | AbortTransaction
)
