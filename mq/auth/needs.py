"""What each type of request needs of its sender. One that is not listed is for nodes alone."""

from collections.abc import Callable, Iterable
from typing import Any

from mq.auth.authorizer import Access, Rights
from mq.protocol import (
    acls,
    classic_groups,
    classic_transactions,
    control,
    groups,
    moves,
    shm,
    stats,
    transactions,
)
from mq.protocol.control import Request
from mq.protocol.wire import Kind

Check = Callable[[Rights, Any], None]

_OPEN_KINDS = frozenset((Kind.PRODUCE, Kind.FETCH, Kind.CONTROL))
"""Their bodies say more. Each batch needs write on its topic and a producer id of the sender's
own, each position needs read on its topic, and control requests follow `NEEDS`."""


def authorize_kind(rights: Rights, kind: Kind) -> None:
    if kind not in _OPEN_KINDS:
        rights.require_node(f"requests of kind {kind.name}")


def authorize(rights: Rights, request: Request[Any]) -> None:
    """Raises `Unauthorized`."""
    if rights.limited:
        NEEDS.get(type(request), _nodes_only)(rights, request)


def _nodes_only(rights: Rights, request: Request[Any]) -> None:
    rights.require_node(type(request).__name__)


def _any_key(rights: Rights, request: Request[Any]) -> None:
    """The reply leaves out what the sender may not see."""


def _cluster(need: Access) -> Check:
    return lambda rights, _: rights.require(need, "cluster")


def _group(need: Access) -> Check:
    return lambda rights, request: rights.require(need, "group", request.group)


def _create_topic(rights: Rights, request: control.CreateTopic) -> None:
    rights.require("admin", "topic", request.name)


def _topic_admin(rights: Rights, request: control.DeleteTopic) -> None:
    rights.require_topic("admin", request.id)


def _list_offsets(rights: Rights, request: control.ListOffsets) -> None:
    rights.require_partitions("see", request.partitions)
    if request.with_transactions:
        rights.require("read", "cluster")


def _delete_records(rights: Rights, request: control.DeleteRecords) -> None:
    rights.require_partitions("admin", (partition for partition, _ in request.below))


def _measure_backlogs(rights: Rights, request: stats.MeasureBacklogs) -> None:
    rights.require_partitions("see", (partition for partition, _ in request.places))


def _get_ticket(rights: Rights, request: shm.GetShmTicket) -> None:
    """Rings take the node's memory. What goes through them is checked like any request."""
    rights.require_some_topic("write" if request.purpose == "produce" else "read")


def _member(
    rights: Rights, request: groups.MemberRequest | classic_groups.ClassicMemberRequest
) -> None:
    rights.require("read", "group", request.sender.group)


def _join(rights: Rights, request: groups.JoinGroup) -> None:
    _member(rights, request)
    for name in request.topics:
        rights.require("read", "topic", name)


def _heartbeat(rights: Rights, request: groups.GroupHeartbeat) -> None:
    _member(rights, request)
    for name in request.matches.topics if request.matches else ():
        rights.require("read", "topic", name)


def _commits(
    rights: Rights, sender: groups.MemberIdentity, commits: Iterable[groups.Commit]
) -> None:
    rights.require("read", "group", sender.group)
    rights.require_partitions("read", (commit.partition for commit in commits))


def _classic_commit(rights: Rights, request: classic_groups.CommitClassic) -> None:
    _member(rights, request)
    rights.require_partitions("read", (partition for partition, _ in request.offsets))


def _delete_offsets(rights: Rights, request: classic_groups.DeleteOffsets) -> None:
    rights.require("admin", "group", request.group)
    rights.require_partitions("read", request.partitions)


def _describe_group(rights: Rights, request: groups.DescribeGroup) -> None:
    rights.require("read" if request.with_payloads else "see", "group", request.group)


def _seek(rights: Rights, request: groups.SeekGroup) -> None:
    rights.require("write", "group", request.group)
    rights.require_partitions("see", (partition for partition, _ in request.offsets))


def _skip(rights: Rights, request: groups.SkipRecord) -> None:
    rights.require("write", "group", request.group)
    rights.require_topic("see", request.partition.topic_id)


def _skip_lost(rights: Rights, request: groups.SkipLost) -> None:
    rights.require("write", "group", request.group)
    rights.require_partitions("see", (partition for partition, _ in request.bookmarks))


def _transactional_id(need: Access) -> Check:
    return lambda rights, asked: rights.require(need, "transactional-id", asked.transactional_id)


def _enrol(rights: Rights, request: transactions.AddPartitionsToTransaction) -> None:
    rights.require("write", "transactional-id", request.claim.transactional_id)
    rights.require_partitions("write", request.partitions)


def _end(rights: Rights, request: transactions.EndTransaction) -> None:
    rights.require("write", "transactional-id", request.claim.transactional_id)
    if request.offsets:
        _commits(rights, request.offsets.sender, request.offsets.commits)


def _enrol_classic(rights: Rights, request: classic_transactions.AddPartitionsClassic) -> None:
    rights.require("write", "transactional-id", request.transactional_id)
    rights.require_partitions("write", request.partitions)


def _enrol_group(rights: Rights, request: classic_transactions.AddGroupToTransaction) -> None:
    rights.require("write", "transactional-id", request.transactional_id)
    rights.require("read", "group", request.group)


def _stage(rights: Rights, request: classic_transactions.StageOffsets) -> None:
    rights.require("write", "transactional-id", request.transactional_id)
    rights.require("read", "group", request.sender.group)
    rights.require_partitions("read", (partition for partition, _ in request.offsets))


NEEDS: dict[type[Request[Any]], Check] = {
    control.GetMetadata: _any_key,
    control.ListOffsets: _list_offsets,
    control.DeleteRecords: _delete_records,
    control.AddPartitionsOnLeader: _nodes_only,
    control.CreateTopic: _create_topic,
    control.DeleteTopic: _topic_admin,
    control.AlterTopic: _topic_admin,
    control.AddPartitions: _topic_admin,
    control.MoveReplicas: _cluster("admin"),
    control.ElectAcceptingLoss: _cluster("admin"),
    control.AcknowledgeLosses: _cluster("admin"),
    control.DescribeCoordinator: _cluster("read"),
    moves.StartPlan: _cluster("admin"),
    moves.CancelPlan: _cluster("admin"),
    moves.ThrottleMoves: _cluster("admin"),
    moves.DrainNode: _cluster("admin"),
    moves.UndrainNode: _cluster("admin"),
    moves.DescribeMoves: _cluster("read"),
    groups.JoinGroup: _join,
    groups.GroupHeartbeat: _heartbeat,
    groups.CommitOffsets: lambda rights, asked: _commits(rights, asked.sender, asked.commits),
    groups.ShareGrowthProgress: _member,
    groups.LeaveGroup: _member,
    groups.ListGroups: _any_key,
    groups.DescribeGroup: _describe_group,
    groups.DeleteGroup: _group("admin"),
    groups.SeekGroup: _seek,
    groups.SkipRecord: _skip,
    groups.SkipLost: _skip_lost,
    classic_groups.JoinClassic: _member,
    classic_groups.SyncClassic: _member,
    classic_groups.ClassicHeartbeat: _member,
    classic_groups.LeaveClassic: _group("read"),
    classic_groups.CommitClassic: _classic_commit,
    classic_groups.FetchOffsets: _group("see"),
    classic_groups.DeleteOffsets: _delete_offsets,
    transactions.InitProducer: _transactional_id("write"),
    transactions.AddPartitionsToTransaction: _enrol,
    transactions.EndTransaction: _end,
    transactions.ListTransactions: _any_key,
    transactions.AbortTransaction: _transactional_id("admin"),
    classic_transactions.InitClassic: _transactional_id("write"),
    classic_transactions.AddPartitionsClassic: _enrol_classic,
    classic_transactions.AddPartitionsAgain: _enrol_classic,
    classic_transactions.AddGroupToTransaction: _enrol_group,
    classic_transactions.StageOffsets: _stage,
    classic_transactions.EndClassic: _transactional_id("write"),
    shm.GetShmTicket: _get_ticket,
    stats.GetRouterStats: _cluster("read"),
    stats.GetShardStats: _cluster("read"),
    stats.MeasureBacklogs: _measure_backlogs,
    acls.AllowKey: _cluster("admin"),
    acls.RevokeKeys: _cluster("admin"),
    acls.RevokeCertificates: _cluster("admin"),
    acls.AddRules: _cluster("admin"),
    acls.RemoveRules: _cluster("admin"),
    acls.ListPrincipals: _cluster("admin"),
    acls.DescribeSelf: _any_key,
}
