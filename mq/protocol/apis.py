"""Every native request: its name on the wire, the process that serves it, and the rights it needs.

A process decodes only the control requests that `APIS` routes to it, so one without a row cannot be
served. `mq.auth.authorizer` checks each request's needs before its handler sees it.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache, reduce
from operator import or_
from typing import Any, Literal, NamedTuple

import msgspec

from mq.protocol import acls, control, groups, moves, shm, stats
from mq.protocol import classic_groups as classic
from mq.protocol import classic_transactions as classic_txn
from mq.protocol import transactions as txn
from mq.protocol.control import Request
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import Resource, Right
from mq.protocol.wire import Buffer, Kind, decode_json

CLIENT_KINDS = frozenset((Kind.PRODUCE, Kind.FETCH, Kind.CONTROL))
"""The kinds of request that a client may send to a shard. Only nodes send the others.

Each batch of a produce needs write on its topic, and a producer id of the sender's own. Each
position of a fetch needs read on its topic. A control request needs what its row says.
"""

Access = Right | Literal["see"]
"""Any right on a thing lets a principal see it, and so does read on the cluster."""


class Route(Enum):
    ROUTER = auto()
    """Any node's router."""

    SHARD = auto()
    """The shard whose number is in the header. For partitions, that is their leader."""

    COORDINATOR = auto()
    """The active coordinator."""


class Need(NamedTuple):
    """One kind of access that the sender of a request must have."""

    access: Access
    resource: Resource
    targets: Callable[[Any], Iterable[str | int]] | None
    """Picks the names or topic ids from the request. With `None`, any one topic will do."""

    when: Callable[[Any], bool] = lambda _: True


Needs = tuple[Need, ...]


class Api(NamedTuple):
    name: str
    """The request's `type` on the wire. Its class states the same `tag`, for msgspec."""

    request: type[Request[Any]]
    route: Route
    needs: Needs | None
    """All must be met. `None` if only nodes may send the request."""


def _group(access: Access) -> Needs:
    return (Need(access, "group", lambda request: [request.group]),)


def _transactional_id(access: Access) -> Needs:
    return (Need(access, "transactional-id", lambda request: [request.transactional_id]),)


def _topics(access: Access, pick: Callable[[Any], Iterable[str | int]]) -> Needs:
    return (Need(access, "topic", pick),)


def _partitions(access: Access) -> Needs:
    return _topics(access, lambda request: (each.topic_id for each in request.partitions))


def _offsets(access: Access) -> Needs:
    return _topics(access, lambda request: _pair_topics(request.offsets))


def _pair_topics(pairs: Iterable[tuple[PartitionId, object]]) -> Iterable[int]:
    return (partition.topic_id for partition, _ in pairs)


def _commit_topics(commits: Iterable[groups.Commit]) -> Iterable[int]:
    return (commit.partition.topic_id for commit in commits)


_NODES_ONLY = None
_ANY_KEY: Needs = ()
"""The reply leaves out what the sender may not see."""

_READ_CLUSTER = (Need("read", "cluster", lambda _: [""]),)
_ADMIN_CLUSTER = (Need("admin", "cluster", lambda _: [""]),)
_ADMIN_TOPIC = _topics("admin", lambda request: [request.id])
_MEMBER = (Need("read", "group", lambda request: [request.sender.group]),)
_WRITE_ID = _transactional_id("write")
_WRITE_CLAIMED_ID = (Need("write", "transactional-id", lambda r: [r.claim.transactional_id]),)

_ROUTER, _SHARD, _COORDINATOR = Route.ROUTER, Route.SHARD, Route.COORDINATOR

# fmt: off
APIS = (
    # Metadata and offsets
    Api("GetMetadata", control.GetMetadata, _ROUTER, _ANY_KEY),
    Api("ListOffsets", control.ListOffsets, _SHARD, (
        *_partitions("see"),
        Need("read", "cluster", lambda _: [""], when=lambda r: r.with_transactions))),
    Api("DeleteRecords", control.DeleteRecords, _SHARD,
        _topics("admin", lambda r: _pair_topics(r.below))),

    # Rings take the node's memory. What goes through them is checked like any request.
    Api("GetTicket", shm.GetShmTicket, _SHARD, (
        Need("write", "topic", None, when=lambda r: r.purpose == "produce"),
        Need("read", "topic", None, when=lambda r: r.purpose != "produce"))),

    # Topics
    Api("CreateTopic", control.CreateTopic, _COORDINATOR, _topics("admin", lambda r: [r.name])),
    Api("DeleteTopic", control.DeleteTopic, _COORDINATOR, _ADMIN_TOPIC),
    Api("AlterTopic", control.AlterTopic, _COORDINATOR, _ADMIN_TOPIC),
    Api("AddPartitions", control.AddPartitions, _COORDINATOR, _ADMIN_TOPIC),

    # Elections and reassignments
    Api("ElectAcceptingLoss", control.ElectAcceptingLoss, _COORDINATOR, _ADMIN_CLUSTER),
    Api("AcknowledgeLosses", control.AcknowledgeLosses, _COORDINATOR, _ADMIN_CLUSTER),
    Api("MoveReplicas", control.MoveReplicas, _COORDINATOR, _ADMIN_CLUSTER),
    Api("StartPlan", moves.StartPlan, _COORDINATOR, _ADMIN_CLUSTER),
    Api("CancelPlan", moves.CancelPlan, _COORDINATOR, _ADMIN_CLUSTER),
    Api("ThrottleMoves", moves.ThrottleMoves, _COORDINATOR, _ADMIN_CLUSTER),
    Api("DrainNode", moves.DrainNode, _COORDINATOR, _ADMIN_CLUSTER),
    Api("UndrainNode", moves.UndrainNode, _COORDINATOR, _ADMIN_CLUSTER),
    Api("DescribeMoves", moves.DescribeMoves, _COORDINATOR, _READ_CLUSTER),

    # Members of native groups
    Api("JoinGroup", groups.JoinGroup, _COORDINATOR, _MEMBER + _topics("read", lambda r: r.topics)),
    Api("GroupHeartbeat", groups.GroupHeartbeat, _COORDINATOR,
        _MEMBER + _topics("read", lambda r: r.matches.topics if r.matches else ())),
    Api("CommitOffsets", groups.CommitOffsets, _COORDINATOR,
        _MEMBER + _topics("read", lambda r: _commit_topics(r.commits))),
    Api("SharePassed", groups.ShareGrowthProgress, _COORDINATOR, _MEMBER),
    Api("LeaveGroup", groups.LeaveGroup, _COORDINATOR, _MEMBER),

    # Members of Kafka's classic groups
    Api("JoinClassic", classic.JoinClassic, _COORDINATOR, _MEMBER),
    Api("SyncClassic", classic.SyncClassic, _COORDINATOR, _MEMBER),
    Api("ClassicHeartbeat", classic.ClassicHeartbeat, _COORDINATOR, _MEMBER),
    Api("CommitClassic", classic.CommitClassic, _COORDINATOR, _MEMBER + _offsets("read")),
    Api("LeaveClassic", classic.LeaveClassic, _COORDINATOR, _group("read")),

    # The administration of groups
    Api("ListGroups", groups.ListGroups, _COORDINATOR, _ANY_KEY),
    Api("DescribeGroup", groups.DescribeGroup, _COORDINATOR, (
        Need("read", "group", lambda r: [r.group], when=lambda r: r.with_payloads),
        *_group("see"))),
    Api("DeleteGroup", groups.DeleteGroup, _COORDINATOR, _group("admin")),
    Api("SeekGroup", groups.SeekGroup, _COORDINATOR, _group("write") + _offsets("see")),
    Api("SkipRecord", groups.SkipRecord, _COORDINATOR,
        _group("write") + _topics("see", lambda r: [r.partition.topic_id])),
    Api("SkipLost", groups.SkipLost, _COORDINATOR, _group("write") + _offsets("see")),
    Api("FetchOffsets", classic.FetchOffsets, _COORDINATOR, _group("see")),
    Api("DeleteOffsets", classic.DeleteOffsets, _COORDINATOR,
        _group("admin") + _partitions("read")),

    # Transactions
    Api("InitProducer", txn.InitProducer, _COORDINATOR, _WRITE_ID),
    Api("EnrolPartitions", txn.AddPartitionsToTransaction, _COORDINATOR,
        _WRITE_CLAIMED_ID + _partitions("write")),
    Api("EndTransaction", txn.EndTransaction, _COORDINATOR, (
        *_WRITE_CLAIMED_ID,
        Need("read", "group", lambda r: [r.offsets.sender.group] if r.offsets else ()),
        Need("read", "topic", lambda r: _commit_topics(r.offsets.commits) if r.offsets else ()))),
    Api("ListTransactions", txn.ListTransactions, _COORDINATOR, _ANY_KEY),
    Api("AbortTransaction", txn.AbortTransaction, _COORDINATOR, _transactional_id("admin")),
    Api("Enrol", control.AddPartitionsOnLeader, _SHARD, _NODES_ONLY),

    # The transactions of Kafka's producers
    Api("InitClassic", classic_txn.InitClassic, _COORDINATOR, _WRITE_ID),
    Api("EnrolClassic", classic_txn.AddPartitionsClassic, _COORDINATOR,
        _WRITE_ID + _partitions("write")),
    Api("EnrolAgain", classic_txn.AddPartitionsAgain, _COORDINATOR,
        _WRITE_ID + _partitions("write")),
    Api("EnrolGroup", classic_txn.AddGroupToTransaction, _COORDINATOR, _WRITE_ID + _group("read")),
    Api("StageOffsets", classic_txn.StageOffsets, _COORDINATOR,
        _WRITE_ID + _MEMBER + _offsets("read")),
    Api("EndClassic", classic_txn.EndClassic, _COORDINATOR, _WRITE_ID),

    # Monitoring
    Api("GetRouterStats", stats.GetRouterStats, _ROUTER, _READ_CLUSTER),
    Api("GetShardStats", stats.GetShardStats, _SHARD, _READ_CLUSTER),
    Api("MeasureBacklogs", stats.MeasureBacklogs, _SHARD,
        _topics("see", lambda r: _pair_topics(r.places))),
    Api("DescribeCoordinator", control.DescribeCoordinator, _COORDINATOR, _READ_CLUSTER),

    # Keys and ACLs
    Api("AllowKey", acls.AllowKey, _COORDINATOR, _ADMIN_CLUSTER),
    Api("RevokeKeys", acls.RevokeKeys, _COORDINATOR, _ADMIN_CLUSTER),
    Api("RevokeCertificates", acls.RevokeCertificates, _COORDINATOR, _ADMIN_CLUSTER),
    Api("AddRules", acls.AddRules, _COORDINATOR, _ADMIN_CLUSTER),
    Api("RemoveRules", acls.RemoveRules, _COORDINATOR, _ADMIN_CLUSTER),
    Api("ListPrincipals", acls.ListPrincipals, _COORDINATOR, _ADMIN_CLUSTER),
    Api("DescribeSelf", acls.DescribeSelf, _COORDINATOR, _ANY_KEY),
)
# fmt: on

API_OF = {api.request: api for api in APIS}


def decode_request(route: Route, body: Buffer) -> Any:
    """Raises `InvalidRequest` unless it is a control request that has this route."""
    return decode_json(body, _decoder(route))


@cache
def _decoder(route: Route) -> "msgspec.json.Decoder[Any]":
    requests: list[Any] = [api.request for api in APIS if api.route is route]
    return msgspec.json.Decoder(reduce(or_, requests))
