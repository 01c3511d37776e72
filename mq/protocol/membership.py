"""What a node and the active coordinator say to each other.

A message is one frame: a version byte, then JSON. Each is one-way, and any may be lost, repeated
or overtaken, so a node repeats itself until the metadata or a notice shows that it was heard.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from mq.protocol.errors import UnsupportedVersion
from mq.protocol.metadata import MetadataDelta
from mq.protocol.replication import Report
from mq.protocol.wire import VERSION, Buffer, decode_json, take

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Label = Annotated[str, Meta(max_length=300)]


class NodeIdentity(Struct, frozen=True):
    """One start of a node's router and shards."""

    node_id: Annotated[int, Meta(ge=0, lt=1 << 32)]
    folder_id: Label
    """Drawn at random when the data folder is made, so a replaced disk has another."""

    incarnation: Count
    """Counts the starts on that folder. It is on disk before any message carries it."""

    nonce: int = 0
    """Drawn at each start, since a restored or copied folder counts the same starts again."""


# To the coordinator.


class Register(Struct, frozen=True, tag="Register"):
    sender: NodeIdentity
    cluster_id: Label | None
    highest_revision: Count
    """What the data folder remembers: `None` and 0 until it has joined a cluster."""

    clean_epoch: Count | None
    """The node epoch in which the node last stopped with everything synced, if it did."""

    address: Label
    coordinator_address: Label
    shard_addresses: Annotated[tuple[Label, ...], Meta(min_length=1, max_length=4096)]
    rack: Label | None
    term_id: Count = 0
    """That of `highest_revision`."""

    kafka_address: Label | None = None
    rebooted: bool = False
    """The machine went down while the node ran, so what was not synced is gone."""
    expects_peers: bool = False
    """It is not meant to be the whole cluster."""

    settled_revision: Count = 0
    """The data folder has had a log for each replica that this revision gave the node."""


class Heartbeat(Struct, frozen=True, tag="Heartbeat"):
    sender: NodeIdentity
    cluster_id: Label
    node_epoch: Count
    revision: Count
    """The metadata that the node has received."""

    settled: Count
    """The metadata that its router and all its shards have acted on."""

    leaving: bool = False
    disk_full: bool = False


class ShardReports(Struct, frozen=True, tag="ShardReports"):
    sender: NodeIdentity
    cluster_id: Label
    node_epoch: Count
    reports: tuple[Report, ...]


ToCoordinator = Register | Heartbeat | ShardReports


# To a node.


class Admitted(Struct, frozen=True, tag="Admitted"):
    """The node's return is stored, and `snapshot` shows what followed from it."""

    recipient: NodeIdentity
    node_epoch: int
    snapshot: MetadataDelta


class MetadataDeltas(Struct, frozen=True, tag="Changes"):
    """Consecutive changes, or one snapshot. With none, it only shows the coordinator at work."""

    changes: tuple[MetadataDelta, ...] = ()


class Dismissed(Struct, frozen=True, tag="Dismissed"):
    """From `revision` on, the node that asked to leave leads nothing."""

    recipient: NodeIdentity
    revision: int


class NodeRefused(Struct, frozen=True, tag="Refused"):
    recipient: NodeIdentity
    reason: str


NoticeBody = Admitted | MetadataDeltas | Dismissed | NodeRefused


class Notice(Struct, frozen=True):
    cluster_id: str
    coordinator_epoch: int
    coordinator_address: str
    body: NoticeBody


_TO_COORDINATOR: "msgspec.json.Decoder[ToCoordinator]" = msgspec.json.Decoder(ToCoordinator)
_NOTICE = msgspec.json.Decoder(Notice)


def encode(message: ToCoordinator | Notice) -> bytes:
    return bytes([VERSION]) + msgspec.json.encode(message)


def decode_to_coordinator(frame: Buffer) -> ToCoordinator:
    """Raises `InvalidRequest` or `UnsupportedVersion`."""
    return _decode(memoryview(frame), _TO_COORDINATOR)


def decode_notice(frame: Buffer) -> Notice:
    """Raises `InvalidRequest` or `UnsupportedVersion`."""
    return _decode(memoryview(frame), _NOTICE)


def _decode(frame: memoryview, decoder: "msgspec.json.Decoder[T]") -> T:
    if (version := take(frame, 0, 1)[0]) != VERSION:
        raise UnsupportedVersion(
            f"A peer speaks membership version {version}, and this release speaks {VERSION}. "
            "Upgrade the older side."
        )
    return decode_json(frame[1:], decoder)
