"""What a shard says to the shards of other nodes, and reports to the coordinator.

A follower shard holds one session with each leader shard. A `ReplicaFetch` lists only the
partitions whose position changed, so idle ones cost nothing. The leader responds to a position
once, when it has something to send for it, and sends at most one reply for each fetch.

    fetch  version u8, node u32, node epoch u64, shard u16, session u64, sequence u64, then for each
           partition a position as in a consumer's fetch, cleaned offset i64, deleted below i64
    reply  version u8, session u64, sequence u64, then the sections of a consumer's reply

A position tells the leader that the follower has every record below it. Each side numbers its
messages from 0. After a gap or a silence the follower starts a session with a higher number, whose
first fetch lists everything.

A replica with damaged batches asks any other for them, outside all sessions, as session 0.

    patch request  as the opening of a fetch, then one position and below i64
    its reply      as the reply to a fetch, with one section

There the sequence is 1 if the request is `settled`, and the position's last epoch is that of the
last batch wanted.
"""

import struct
from typing import NamedTuple

from msgspec import Struct

from mq.protocol.errors import UnsupportedVersion
from mq.protocol.fetch import POSITION, Position
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import VERSION, unpack

_REQUEST = struct.Struct("<BIQHQQ")
_WANTED = struct.Struct(POSITION.format + "q")
_REPLY = struct.Struct("<BQQ")

PATCH_SESSION = 0

SESSION_LOST = (1 << 64) - 1
"""The sequence number of a reply that says: start a new session."""


class ShardId(NamedTuple):
    node: int
    number: int


class ReplicaFetch(NamedTuple):
    follower: ShardId
    node_epoch: int
    session: int
    sequence: int
    positions: bytes
    """Each is a `FollowerPosition` of `sections.pxd`."""


class PatchRequest(NamedTuple):
    position: Position
    below: int
    settled: bool
    """Only batches below the last stable offset will do, and aborted ones without their records."""


class ReplicaFetchReply(NamedTuple):
    session: int
    sequence: int
    sections: memoryview


def encode_replica_fetch(request: ReplicaFetch) -> bytes:
    node, shard = request.follower
    opening = _REQUEST.pack(
        VERSION, node, request.node_epoch, shard, request.session, request.sequence
    )
    return opening + request.positions


def decode_request(message: memoryview) -> ReplicaFetch | PatchRequest:
    version, node, node_epoch, shard, session, sequence = unpack(_REQUEST, message)
    _check_version(version)
    if session == PATCH_SESSION:
        *fields, below = unpack(_WANTED, message, _REQUEST.size)
        return PatchRequest(Position.from_fields(fields), below, bool(sequence))
    positions = message[_REQUEST.size :].tobytes()
    return ReplicaFetch(ShardId(node, shard), node_epoch, session, sequence, positions)


def encode_patch_request(sender: ShardId, request: PatchRequest) -> bytes:
    opening = _REQUEST.pack(VERSION, sender.node, 0, sender.number, PATCH_SESSION, request.settled)
    return opening + _WANTED.pack(*request.position.fields(), request.below)


def encode_reply_opening(session: int, sequence: int) -> bytes:
    return _REPLY.pack(VERSION, session, sequence)


def decode_reply(message: memoryview) -> ReplicaFetchReply:
    version, session, sequence = unpack(_REPLY, message)
    _check_version(version)
    return ReplicaFetchReply(session, sequence, message[_REPLY.size :])


def _check_version(version: int) -> None:
    if version != VERSION:
        raise UnsupportedVersion(f"A peer replicates in version {version}, this node in {VERSION}.")


# Reports get no reply. A shard repeats each until a change to the partition makes it moot.


class ProposeIsr(Struct, frozen=True, tag="ProposeIsr"):
    """A leader asks for another ISR.

    If `version` is current the coordinator raises it, whether it accepts the ISR or not. So a
    higher version is the leader's only proof that no copy of the proposal can still succeed.
    """

    partition: PartitionId
    version: int
    isr: tuple[int, ...]
    joining: dict[int, int]
    """For each node that is new to the ISR, the node epoch in which it caught up."""

    early_acks: tuple[int, ...] | None = None
    """The partition's, if they are to change."""


class LostTail(Struct, frozen=True, tag="LostTail"):
    """A node of the partition's `early_acks` has records that its leader lacks. It keeps them
    until the coordinator has stored the possible loss, and with that has taken it off the list."""

    partition: PartitionId
    leader_epoch: int
    first_offset: int
    end_offset: int


class ReplicaFault(Struct, frozen=True, tag="ReplicaFault"):
    """A replica is damaged or its disk has failed.

    If `leader_epoch` is current and another replica may lead, the coordinator takes this one out of
    the ISR and the eligible set, and raises the leader epoch even if it was in neither: that voids
    the progress that the leader has on record for it. The last that may lead stays eligible, and
    goes on leading unless it is `offline` and the partition has other replicas.
    """

    partition: PartitionId
    leader_epoch: int
    cause: str
    offline: bool = False
    """No part of the log can be read, until the node is restarted."""


class RecordsDeleted(Struct, frozen=True, tag="RecordsDeleted"):
    """A leader asks for a deletion to be stored, so that no election can bring the records back."""

    partition: PartitionId
    leader_epoch: int
    below: int


class LogEnd(Struct, frozen=True, tag="LogEnd"):
    """How far a replica of a leaderless partition reaches. It holds for `leader_epoch` only."""

    partition: PartitionId
    leader_epoch: int
    last_epoch: int | None
    end_offset: int
    damaged: bool = False
    """The log does not open, so its end is unknown. It ranks below every other."""

    missing: bool = False
    """The node started without the log's folder, and has not been in the ISR since."""

    deleted_below: int = 0
    """How far it has durably deleted records on request."""


class CopyProgress(Struct, frozen=True, tag="CopyProgress"):
    """How far a leader has filled a move's new replicas. It decides nothing, and is only shown."""

    partition: PartitionId
    copy_bytes: int
    copied_bytes: int
    outpaced: bool
    """One of them has lately gained nothing on the partition's writers."""

    throttled: bool
    """The throttle held that one back."""


Report = ProposeIsr | ReplicaFault | RecordsDeleted | LogEnd | CopyProgress | LostTail
