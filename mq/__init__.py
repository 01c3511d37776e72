"""A durable, replicated message queue. These names are the SDK; docs/guide/sdk.md is its manual."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mq import aio as aio
    from mq import testing as testing
    from mq.client.admin.api import Admin
    from mq.client.admin.descriptions import (
        AlterationPreview,
        ClusterDescription,
        GroupDescription,
        MemberDescription,
        OffsetChange,
        PartitionDescription,
        PartitionProgress,
        TopicDescription,
    )
    from mq.client.consumer.api import Consumer
    from mq.client.consumer.dead_letters import DeadLetter
    from mq.client.producer.api import Producer, Transaction
    from mq.client.producer.delivery import Delivery, Receipt
    from mq.protocol.control import CoordinatorStatus, Election, NodeInfo, PossibleLoss
    from mq.protocol.errors import (
        ClientClosed,
        CommitUnknown,
        CorruptRecord,
        DeliveryError,
        DeserializationError,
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
    from mq.protocol.groups import GroupSummary
    from mq.protocol.moves import Handover, Move, MoveProgress, MoveStatus, PlanProgress
    from mq.protocol.principals import Principal, Rule
    from mq.protocol.transactions import TransactionDescription
    from mq.records import Record

__version__ = "0.1.0"

__all__ = [
    "Admin",
    "AlterationPreview",
    "ClientClosed",
    "ClusterDescription",
    "CommitUnknown",
    "Consumer",
    "CoordinatorStatus",
    "CorruptRecord",
    "DeadLetter",
    "Delivery",
    "DeliveryError",
    "DeserializationError",
    "DiskFull",
    "Election",
    "Error",
    "Fenced",
    "GroupDescription",
    "GroupInUse",
    "GroupSummary",
    "Handover",
    "InvalidConfig",
    "InvalidRequest",
    "MemberDescription",
    "MessageTooLarge",
    "MissingKey",
    "Move",
    "MoveProgress",
    "MoveStatus",
    "NodeInfo",
    "NotEnoughReplicas",
    "OffsetChange",
    "OffsetOutOfRange",
    "OutOfSequence",
    "PartitionDescription",
    "PartitionProgress",
    "PartitionsLost",
    "PlanProgress",
    "PossibleLoss",
    "Principal",
    "Producer",
    "Receipt",
    "Record",
    "Rule",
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

_MODULES = {
    "Admin": "client.admin.api",
    "AlterationPreview": "client.admin.descriptions",
    "ClusterDescription": "client.admin.descriptions",
    "Consumer": "client.consumer.api",
    "CoordinatorStatus": "protocol.control",
    "DeadLetter": "client.consumer.dead_letters",
    "Delivery": "client.producer.delivery",
    "Election": "protocol.control",
    "GroupDescription": "client.admin.descriptions",
    "GroupSummary": "protocol.groups",
    "Handover": "protocol.moves",
    "MemberDescription": "client.admin.descriptions",
    "Move": "protocol.moves",
    "MoveProgress": "protocol.moves",
    "MoveStatus": "protocol.moves",
    "NodeInfo": "protocol.control",
    "OffsetChange": "client.admin.descriptions",
    "PartitionDescription": "client.admin.descriptions",
    "PartitionProgress": "client.admin.descriptions",
    "PlanProgress": "protocol.moves",
    "PossibleLoss": "protocol.control",
    "Principal": "protocol.principals",
    "Producer": "client.producer.api",
    "Receipt": "client.producer.delivery",
    "Record": "records",
    "Rule": "protocol.principals",
    "TopicDescription": "client.admin.descriptions",
    "Transaction": "client.producer.api",
    "TransactionDescription": "protocol.transactions",
}
"""Where each name that is not an error comes from."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Names load on first use, since brokers and every run of pytest import this package."""
        if name in ("aio", "testing"):
            return import_module(f"mq.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'mq' has no attribute {name!r}")
        module = import_module(f"mq.{_MODULES.get(name, 'protocol.errors')}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
