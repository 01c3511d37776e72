"""The records of `__transactions`: one for each transactional id, which holds all its state.

A key is `["id", name]`; a value is `[version, {...}]`, or null.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.internal_topics.state_log import malformed, unknown_version, version_prefixes
from mq.protocol.classic_transactions import ProducerIdAndEpoch
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import TransactionTicket

VERSION = 2


class Decision(Struct, frozen=True, omit_defaults=True):
    """An ended transaction, with the work that may still be left of it."""

    ticket: TransactionTicket
    commit: bool
    opened_ms: int
    partitions: tuple[PartitionId, ...] = ()
    offsets: tuple[PendingOffsets, ...] = ()
    keeps_epoch: bool = False
    """Its markers end the ticket's round alone."""


class TransactionMetadata(Struct, frozen=True, omit_defaults=True):
    owner: str
    timeout_ms: int
    ticket: TransactionTicket
    """Of the open transaction, or else of the next."""

    since_ms: int
    """When that transaction was opened, or else when the ticket was drawn."""

    last_commit: int
    former_commit: int
    """The highest ticket numbers that may have committed: under any owner, and under an earlier."""

    partitions: tuple[PartitionId, ...] = ()
    offsets: tuple[PendingOffsets, ...] = ()
    """Both are those of the open transaction. Offsets are here for each of its groups."""

    reserved: tuple[PartitionId, ...] = ()
    """The transaction may add these without a further record, so a successor counts them in.

    They are those of the commit in `decision`, and lapse with it."""

    is_hot: bool = False
    """The transaction began right after the last, so its commit reserves for the next."""

    decision: Decision | None = None
    cause: str = ""
    """Why the last transaction was aborted."""

    is_classic: bool = False
    """The owner is a producer of Kafka's."""

    former: ProducerIdAndEpoch | None = None
    """The id and epoch that it may still use, until the new epoch's first transaction ends."""

    after_commit: TransactionTicket | None = None
    """The unused ticket of an epoch that ended on a commit, when a lost marker was repaired."""

    @property
    def is_open(self) -> bool:
        return bool(self.partitions or self.offsets)


_KEY = msgspec.json.Decoder(tuple[Literal["id"], str])
_VALUE = msgspec.json.Decoder(tuple[int, TransactionMetadata])
_PREFIXES = version_prefixes(VERSION)


def encode(name: str, entry: TransactionMetadata | None) -> tuple[bytes, bytes | None]:
    value = None if entry is None else msgspec.json.encode((VERSION, entry))
    return msgspec.json.encode(("id", name)), value


def decode(key: bytes, value: bytes | None) -> tuple[str, TransactionMetadata | None]:
    if value is not None and not value.startswith(_PREFIXES):
        raise unknown_version(value, VERSION)
    try:
        return _KEY.decode(key)[1], None if value is None else _VALUE.decode(value)[1]
    except ValueError as error:
        raise malformed(error) from None
