"""A durable, replicated message queue. These names are the SDK; docs/sdk.md is its manual."""

from importlib import import_module
from typing import TYPE_CHECKING

from mq.protocol.control import CoordinatorStatus, Election, NodeInfo, PossibleLoss
from mq.protocol.errors import (
    ClientClosed,
    CommitUnknown,
    CorruptRecord,
    DeliveryError,
    DiskFull,
    Error,
    Fenced,
    GroupInUse,
    InvalidConfig,
    InvalidRequest,
    MessageTooLarge,
    MissingKey,
    NotEnoughReplicas,
    OffsetOutOfRange,
    OutOfSequence,
    PartitionsLost,
    StorageFailed,
    TimedOut,
    TopicExists,
    TransactionAborted,
    Unauthorized,
    Unavailable,
    UnknownGroup,
    UnknownTopic,
    UnsupportedVersion,
)
from mq.records import Record

if TYPE_CHECKING:
    from mq import aio as aio
    from mq import testing as testing
    from mq.client.admin import Admin
    from mq.client.consumer import Consumer
    from mq.client.dead_letters import DeadLetter
    from mq.client.delivery import Delivery
    from mq.client.descriptions import ClusterDescription, PartitionDescription, TopicDescription
    from mq.client.group.descriptions import (
        GroupDescription,
        GroupSummary,
        MemberDescription,
        OffsetChange,
        PartitionProgress,
    )
    from mq.client.outcome import Receipt
    from mq.client.producer import Producer
    from mq.client.transaction.blocking import Transaction
    from mq.protocol.transactions import TransactionDescription

__version__ = "0.1.0"

__all__ = [
    "Admin",
    "ClientClosed",
    "ClusterDescription",
    "CommitUnknown",
    "Consumer",
    "CoordinatorStatus",
    "CorruptRecord",
    "DeadLetter",
    "Delivery",
    "DeliveryError",
    "DiskFull",
    "Election",
    "Error",
    "Fenced",
    "GroupDescription",
    "GroupInUse",
    "GroupSummary",
    "InvalidConfig",
    "InvalidRequest",
    "MemberDescription",
    "MessageTooLarge",
    "MissingKey",
    "NodeInfo",
    "NotEnoughReplicas",
    "OffsetChange",
    "OffsetOutOfRange",
    "OutOfSequence",
    "PartitionDescription",
    "PartitionProgress",
    "PartitionsLost",
    "PossibleLoss",
    "Producer",
    "Receipt",
    "Record",
    "StorageFailed",
    "TimedOut",
    "TopicDescription",
    "TopicExists",
    "Transaction",
    "TransactionAborted",
    "TransactionDescription",
    "Unauthorized",
    "Unavailable",
    "UnknownGroup",
    "UnknownTopic",
    "UnsupportedVersion",
]

_CLIENT_MODULES = {
    "Admin": "admin",
    "ClusterDescription": "descriptions",
    "Consumer": "consumer",
    "DeadLetter": "dead_letters",
    "Delivery": "delivery",
    "GroupDescription": "group.descriptions",
    "GroupSummary": "group.descriptions",
    "MemberDescription": "group.descriptions",
    "OffsetChange": "group.descriptions",
    "PartitionDescription": "descriptions",
    "PartitionProgress": "group.descriptions",
    "Producer": "producer",
    "Receipt": "outcome",
    "TopicDescription": "descriptions",
    "Transaction": "transaction.blocking",
    "TransactionDescription": "transaction.administration",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The clients load on first use, since broker processes import this package too."""
        if name in ("aio", "testing"):
            return import_module(f"mq.{name}")
        if name not in _CLIENT_MODULES:
            raise AttributeError(f"module 'mq' has no attribute {name!r}")
        return getattr(import_module(f"mq.client.{_CLIENT_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
