"""Every error mq raises, and the form in which one crosses the wire.

An error travels as its `code`. Its class's name is public too: users catch it, and the nodes count
errors by it.
"""

import shlex
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

_BY_CODE: dict[int, type["Error"]] = {}


class Error(Exception):
    """The base of every mq error. Its text says what happened and what to do."""

    code: ClassVar[int] = 0
    """The error's number on the wire. Numbers are never reused."""

    retriable: ClassVar[bool] = False
    """Whether the same request may succeed later. The SDK retries these until its timeout."""

    def __init__(self, message: str, *, maybe_written: bool = False) -> None:
        super().__init__(message)
        self.maybe_written = maybe_written
        """For a failed send: whether the record may be in the log all the same."""

    def __init_subclass__(cls, code: int | None = None, retriable: bool | None = None) -> None:
        if code is not None:
            assert code not in _BY_CODE, f"error code {code} is taken"
            cls.code = code
            _BY_CODE[code] = cls
        if retriable is not None:
            cls.retriable = retriable


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error as it travels."""

    code: int
    message: str
    maybe_written: bool = False

    @classmethod
    def of(cls, error: Error) -> "Failure":
        return cls(error.code, str(error), error.maybe_written)

    def error(self) -> Error:
        """The error to raise. A code from a later release becomes a plain `Error`."""
        return _BY_CODE.get(self.code, Error)(self.message, maybe_written=self.maybe_written)


class InvalidRequest(Error, code=1):
    """A message that does not follow the wire protocol."""


class UnsupportedVersion(Error, code=2):
    """A message or a file in a format that this release does not know."""


class InvalidConfig(Error, ValueError, code=3):
    """A name, setting or argument that mq cannot accept."""


class UnknownTopic(Error, code=4):
    """No topic or partition of that name exists."""


class TopicExists(Error, code=5):
    """A topic of that name exists already."""


class MessageTooLarge(Error, code=6):
    """A record, batch or request is above its limit."""


class CorruptRecord(Error, code=7):
    """Records fail their checksum or framing, in a request or on disk."""


class OffsetOutOfRange(Error, code=8):
    """The records at a consumer's position are gone."""

    partition: tuple[str, int] | None = None
    """For a consumer: the `(topic, partition)` that has lost them."""

    count = 0
    """For a consumer: how many offsets they took."""

    loss = ""
    """For a consumer: the sentence that says what was lost, without any advice."""

    group: str | None = None
    resume_offset: int | None = None
    """Where to go on. After retention it is `None`, since an offset would soon expire too."""

    def with_advice(self, alternative: str, options: str = "") -> str:
        """The loss, the command that moves the group past it, and the `alternative` to that."""
        if self.group is not None and self.partition is not None:
            (topic, number), offset = self.partition, self.resume_offset
            to = "--to retained" if offset is None else f"--topic={topic} -p {number} --to {offset}"
            flags, name = f"{to} {options}".rstrip(), shlex.quote(self.group)
            words = f"{flags} -- {name}" if self.group.startswith("-") else f"{name} {flags}"
            verb = "run" if offset is None else "stop the group and run"
            alternative = f"{verb} `mq group seek {words}`, or {alternative}"
        return f"{self.loss} To go on without them, {alternative}."


class DiskFull(Error, code=9):
    """A node has only its reserve of disk space left."""


class StorageFailed(Error, code=10):
    """A partition is offline on its node after a disk error."""


class OutOfSequence(Error, code=11):
    """A batch does not follow the last one that the partition has from its producer."""


class Fenced(Error, code=12):
    """A newer incarnation has taken this one's place."""


class Unauthorized(Error, code=13):
    """The client is not admitted, or no rule of its name allows the request."""


class NotEnoughReplicas(Error, code=14, retriable=True):
    """Fewer replicas are in sync than `min.insync.replicas` asks for."""


class Unavailable(Error, code=15, retriable=True):
    """The cluster, or the part of it that is needed, does not answer."""


class NotLeader(Unavailable, code=16):
    """The request reached a shard that does not lead the partition: refresh the metadata."""


class NotCoordinator(Unavailable, code=17):
    """The request reached a node whose coordinator is a standby: refresh the metadata."""


class Busy(Unavailable, code=18):
    """The node has no room for the request or its reply just now."""


class PartitionsLost(Error, code=19):
    """A consumer was removed from its group, or no longer owns the partitions it named."""


class UnknownGroup(Error, code=20):
    """No consumer group of that name exists."""


class GroupInUse(Error, code=21):
    """A group has members, so it cannot be sought, deleted, or joined by another kind."""


class MissingKey(Error, ValueError, code=22):
    """A record without a key was sent to a compacted topic."""


class NotEnrolled(Error, code=23):
    """A partition's leader does not know of the transaction: add the partition, and resend."""


class TransactionAborted(Error, code=24):
    """Nothing of the transaction counts. Its consumer is rewound: poll again, and begin another."""

    @classmethod
    def because(cls, cause: object) -> "TransactionAborted":
        """The error for a transaction that this cause has ended."""
        error = cls(f"The transaction was aborted. {cause}")
        error.__cause__ = cause if isinstance(cause, Error) else None
        return error


class UnknownProducer(OutOfSequence, code=40):
    """A batch is not its producer's first, and the partition remembers none before it."""


class StalePlacement(Unavailable, code=60):
    """A batch was placed before its topic grew, and is not in the log: place its records again."""


class StaleGeneration(PartitionsLost, code=30):
    """A Kafka client names a generation of its group that is not the present one."""


class Rebalancing(Error, code=31):
    """A Kafka client's group is being assigned anew, and the client must join it again."""


class ProtocolMismatch(Error, code=32):
    """A Kafka client cannot work with the members that its group has."""


class InstanceFenced(Fenced, code=25):
    """Another consumer has the instance id in whose name a transaction brought offsets."""


class StaleConnection(NotCoordinator, code=61):
    """A Kafka producer's request came over a connection that a newer one may have overtaken."""


class Unconfirmed(Error, code=62, retriable=True):
    """A Kafka producer's batch may be left over from an aborted transaction: send it again."""


class InvalidTopic(InvalidConfig, code=50):
    """A name is not one that a topic may have, or the topic is internal."""


class InvalidPartitionCount(InvalidConfig, code=51):
    """A topic cannot have that many partitions, or that few."""


class InvalidReplicaCount(InvalidConfig, code=52):
    """The cluster cannot give a topic that many replicas."""


class InvalidPlacement(InvalidConfig, code=53):
    """The nodes that were named for new partitions cannot hold them."""


# Raised by clients alone, so they have no code of their own.


class CommitUnknown(Error):
    """A transaction is committed whole or not at all, but the cluster has not said which."""


class TimedOut(Unavailable, TimeoutError):
    """The time given to `flush` or `result` ran out. The sends go on."""


class ClientClosed(Error, RuntimeError):
    """The client was closed, or belongs to the process that this one was forked from."""


class DeserializationError(Error, ValueError):
    """A consumer's deserializer raised the `__cause__`. The record has not been handed out."""

    record: Any = None
    """The `Record`, as it is stored."""


class DeliveryError(Error):
    """Sends failed, and nobody has looked at their errors."""

    def __init__(self, message: str, failures: Sequence[Error] = ()) -> None:
        super().__init__(message, maybe_written=any(error.maybe_written for error in failures))
        self.failures = list(failures)
        """One error for each record."""
