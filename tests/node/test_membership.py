"""A node's side of membership, against notices that arrive late, twice or from strangers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.node.membership import Left, NodeMembership, SendToCoordinator
from mq.process.supervision import ActiveCoordinator, Fatal, Update
from mq.protocol import membership as wire
from mq.protocol.errors import InvalidRequest, UnsupportedVersion
from mq.protocol.membership import (
    Admitted,
    Dismissed,
    MetadataDeltas,
    NodeIdentity,
    NodeRefused,
    Notice,
    Register,
    ShardReports,
)
from mq.protocol.metadata import MetadataDelta, Node, PartitionId
from mq.protocol.replication import LogEnd

ME = NodeIdentity(1, "folder", incarnation=4)
EARLIER = NodeIdentity(1, "folder", incarnation=3)
REGISTER = Register(ME, "c", 10, None, "a:1", "a:2", ("a:3",), None)
NODES = (Node(1, 7, True, "a:1", "a:2", ("a:3",)), Node(2, 1, True, "b:1", "b:2", ("b:3",)))
REPORTS = (LogEnd(PartitionId(5, 0), 1, None, 0),)


def notice(body, cluster="c", epoch=2, address="a:2"):
    return Notice(cluster, epoch, address, body)


def admitted(revision=11, recipient=ME):
    return Admitted(recipient, 7, MetadataDelta("c", None, revision, 1, 2, NODES))


def changes(*revisions):
    return MetadataDeltas(
        tuple(MetadataDelta("c", revision - 1, revision, 1, 2) for revision in revisions)
    )


def addresses(effects):
    return [effect.address for effect in effects]


@pytest.fixture
def newcomer():
    membership = NodeMembership(REGISTER)
    assert membership.tick(0, healthy=True) == []
    assert membership.hint(ActiveCoordinator("a:2", 2), 0) == [SendToCoordinator("a:2", REGISTER)]
    return membership


@pytest.fixture
def member(newcomer):
    assert newcomer.receive(notice(admitted()), 0) == [Update(7, admitted().snapshot)]
    return newcomer


def test_nothing_reaches_the_children_before_this_start_is_admitted(newcomer):
    snapshot = MetadataDeltas((admitted().snapshot,))
    for body in (snapshot, admitted(recipient=EARLIER), NodeRefused(EARLIER, "stale")):
        assert newcomer.receive(notice(body), 0) == []
    assert newcomer.report(REPORTS) == []
    assert newcomer.tick(newcomer.due, healthy=True) == [SendToCoordinator("a:2", REGISTER)]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (notice(admitted(), cluster="other"), "runs cluster other"),
        (notice(admitted(revision=9)), "rolled back"),
        (notice(NodeRefused(ME, "for a reason")), "for a reason"),
    ],
)
def test_a_refusal_or_another_history_is_fatal(newcomer, message, cause):
    (fatal,) = newcomer.receive(message, 0)
    assert isinstance(fatal, Fatal)
    assert cause in fatal.reason
    assert newcomer.tick(1, healthy=True) == []


def test_changes_apply_once_and_in_order(member):
    arrivals = [changes(13), changes(12), changes(12), admitted(), changes(12, 13, 14)]
    updates = [update for body in arrivals for update in member.receive(notice(body), 0)]
    assert [update.change.revision for update in updates] == [12, 13, 14]


def test_an_older_coordinator_and_another_cluster_are_ignored(member):
    assert member.receive(notice(changes(12), epoch=1), 0) == []
    assert member.receive(notice(NodeRefused(ME, "stale"), epoch=1), 0) == []
    assert member.receive(notice(changes(12), cluster="other", epoch=9), 0) == []
    assert member.hint(ActiveCoordinator("b:2", 1), 0) == []
    assert member.report(REPORTS) == [SendToCoordinator("a:2", ShardReports(ME, "c", 7, REPORTS))]


def test_heartbeats_go_only_while_healthy_and_at_once_when_children_settle(member):
    assert member.tick(0.1, healthy=False) == []
    assert len(member.tick(0.35, healthy=True)) == 1
    assert member.tick(0.4, healthy=True) == []
    (send,) = member.settled(11, 0.4)
    assert send.message.settled == 11
    assert member.settled(11, 0.41) == []


def test_a_silent_coordinator_makes_the_node_try_all_of_them(member):
    assert addresses(member.tick(1, healthy=True)) == ["a:2", "b:2"]
    member.receive(notice(MetadataDeltas(), epoch=3, address="b:2"), 1.1)
    assert addresses(member.tick(1.25, healthy=True)) == ["b:2"]


def test_leaving_ends_only_once_the_handover_has_reached_the_children(member):
    (send,) = member.leave(0)
    assert send.message.leaving
    assert member.receive(notice(Dismissed(ME, 12)), 0) == []
    member.receive(notice(changes(12)), 0)
    assert member.receive(notice(Dismissed(ME, 12)), 0) == [Left()]
    assert member.receive(notice(Dismissed(ME, 12)), 0) == []


def test_a_node_that_was_never_admitted_leaves_at_once(newcomer):
    assert newcomer.leave(0) == [Left()]


def test_an_unknown_version_is_refused_by_name():
    with pytest.raises(UnsupportedVersion, match="version 9"):
        wire.decode_to_coordinator(b"\x09" + wire.encode(REGISTER)[1:])


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 150), st.binary(max_size=4), st.integers(0, 4))
def test_a_spoilt_frame_decodes_or_is_an_invalid_request(position, inserted, removed):
    frame = wire.encode(REGISTER)
    try:
        message = wire.decode_to_coordinator(
            frame[:position] + inserted + frame[position + removed :]
        )
    except InvalidRequest:
        return
    assert wire.decode_to_coordinator(wire.encode(message)) == message
