"""Every request of the protocol, sent to a real node with a key that has no rights."""

import importlib
import pkgutil

import pytest

import mq
import mq.protocol
from mq.protocol import acls, classic_groups, control, fetch, groups, moves, produce, shm, stats
from mq.protocol import classic_transactions as classic_txn
from mq.protocol import transactions as txn
from mq.protocol.apis import API_OF
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import Rule
from mq.protocol.wire import COORDINATOR, ROUTER, Kind
from mq.transport.keys import Key
from tests.secured import KeyedWire, User, batch, root

SHARD = 0
NAME = "needs"
"""Of a topic, a group and a transactional id, which all exist."""

SENDER = groups.MemberIdentity(NAME, "member")
CLASSIC = classic_groups.ClassicMemberIdentity(NAME, 1, "member")
CLAIM = txn.TransactionRef(NAME, "owner", 1)
IDENTITY = classic_txn.ProducerIdAndEpoch(1, 0)
RULES = (Rule("admin", "cluster"),)


def denied_requests(place):
    commit = groups.Commit(place, 1, groups.CommittedOffset(0))
    return {
        ROUTER: [stats.GetRouterStats()],
        SHARD: [
            control.ListOffsets((place,)),
            control.DeleteRecords(((place, 0),)),
            control.AddPartitionsOnLeader(1, 1, 1, (place,)),
            stats.GetShardStats(),
            stats.MeasureBacklogs(((place, 0),)),
            shm.GetShmTicket(shm.namespace_id(), "fetch"),
        ],
        COORDINATOR: [
            control.CreateTopic(7, "other", 1, None, {}),
            control.DeleteTopic(place.topic_id),
            control.AlterTopic(place.topic_id, {}),
            control.AddPartitions(place.topic_id, 2),
            control.MoveReplicas(place, (1,)),
            control.ElectAcceptingLoss((place,)),
            control.AcknowledgeLosses(1),
            control.DescribeCoordinator(),
            moves.StartPlan(1, moves.Rebalance(), None),
            moves.CancelPlan(1),
            moves.ThrottleMoves(None),
            moves.DrainNode(1),
            moves.UndrainNode(1),
            moves.DescribeMoves(),
            groups.JoinGroup(SENDER, "name", (NAME,), 10_000, 10_000),
            groups.GroupHeartbeat(SENDER, 1, 0, 0),
            groups.CommitOffsets(SENDER, 1, (commit,)),
            groups.ShareGrowthProgress(SENDER, (), ()),
            groups.LeaveGroup(SENDER),
            groups.DescribeGroup(NAME),
            groups.DeleteGroup(NAME, 1),
            groups.SeekGroup(NAME, None, 1, ((place, 0),)),
            groups.SkipRecord(NAME, place, 0),
            groups.SkipLost(NAME, ((place, groups.CommittedOffset(0)),)),
            classic_groups.JoinClassic(CLASSIC, "", "", "consumer", (), 10_000, 10_000),
            classic_groups.SyncClassic(CLASSIC),
            classic_groups.ClassicHeartbeat(CLASSIC),
            classic_groups.LeaveClassic(NAME, ()),
            classic_groups.CommitClassic(CLASSIC, ((place, None),)),
            classic_groups.FetchOffsets(NAME),
            classic_groups.DeleteOffsets(NAME, (place,)),
            txn.InitProducer(NAME, "owner", 10_000),
            txn.AddPartitionsToTransaction(CLAIM, (place,)),
            txn.EndTransaction(CLAIM, commit=False),
            txn.AbortTransaction(NAME, 1),
            classic_txn.InitClassic(NAME, 10_000),
            classic_txn.AddPartitionsClassic(NAME, IDENTITY, (place,)),
            classic_txn.AddPartitionsAgain(NAME, IDENTITY, (place,)),
            classic_txn.AddGroupToTransaction(NAME, IDENTITY, NAME),
            classic_txn.StageOffsets(NAME, IDENTITY, classic_txn.ClassicMemberIdentity(NAME), ()),
            classic_txn.EndClassic(NAME, IDENTITY, commit=False),
            acls.AllowKey("intruder", Key.generate().public),
            acls.RevokeKeys("intruder", ()),
            acls.RevokeCertificates("intruder"),
            acls.AddRules("intruder", RULES),
            acls.RemoveRules("intruder", RULES),
            acls.ListPrincipals(),
        ],
    }


ANSWERED_WITH_NOTHING = [
    (ROUTER, control.GetMetadata(), lambda reply: reply.topics + reply.denied),
    (COORDINATOR, groups.ListGroups(), tuple),
    (COORDINATOR, txn.ListTransactions(), tuple),
    (COORDINATOR, acls.DescribeSelf(), lambda reply: reply.rules),
]


@pytest.fixture(scope="module")
def place(secured):
    """A partition with a record, a group's offset and an open transaction."""
    with (
        root(secured) as admin,
        KeyedWire(secured.address(1), secured.credentials) as wire,
        mq.Producer(
            secured.servers,
            credentials=secured.credentials,
            transactional_id=NAME,
            transaction_timeout=600,
        ) as producer,
    ):
        admin.create_topic(NAME)
        admin.seek_group(NAME, "earliest", NAME)
        with producer.transaction():
            producer.send(NAME, b"secret").result()
            assert admin.list_groups()
            assert admin.list_transactions()
            yield wire.locate(NAME)[0]


@pytest.fixture(scope="module")
def nobody(secured):
    with User(secured).wire() as wire:
        yield wire


def test_every_type_of_request_has_a_row_and_a_case():
    for module in pkgutil.iter_modules(mq.protocol.__path__, "mq.protocol."):
        importlib.import_module(module.name)
    types = {each for each in control.Request.__subclasses__() if each.__module__.startswith("mq.")}
    cases = [request for _, request, _ in ANSWERED_WITH_NOTHING]
    cases += [each for listed in denied_requests(PartitionId(1, 0)).values() for each in listed]
    assert types == set(API_OF) == set(map(type, cases))
    assert set(Kind.__members__) == {
        "ERROR",
        "CONTROL",
        "PRODUCE",
        "FETCH",
        "COORDINATOR_PRODUCE",
        "SENDFILE_FETCH",
    }


@pytest.mark.parametrize("topic_exists", [True, False])
def test_control_requests_are_denied(nobody, place, topic_exists):
    for route, requests in denied_requests(place if topic_exists else PartitionId(1, 0)).items():
        for request in requests:
            assert isinstance(nobody.control(route, request), mq.Unauthorized), request


def test_lists_are_empty(nobody, place):
    for route, request, content in ANSWERED_WITH_NOTHING:
        assert content(nobody.control(route, request)) == (), request


def test_a_produce_is_denied(nobody, place):
    body = produce.encode_table(True, [(place, len(batch()))]) + batch()
    (result,) = produce.decode_reply(nobody.ask(Kind.PRODUCE, SHARD, body))
    assert isinstance(result, mq.Unauthorized)
    assert NAME not in str(result)


def test_a_fetch_is_denied(nobody, place):
    body = fetch.encode_request(fetch.Fetch(0, 1000, [fetch.Position(place, 1, 0, None)]))
    ((_, notice),) = fetch.decode_reply(nobody.ask(Kind.FETCH, SHARD, body))
    assert isinstance(notice.failure.error(), mq.Unauthorized)


def test_no_key_borrows_files_as_the_kafka_listener_does(secured):
    with User(secured, admin={"cluster": True}).wire() as wire:
        assert isinstance(wire.ask(Kind.SENDFILE_FETCH, SHARD, b""), mq.InvalidRequest)


def test_not_even_an_administrator_sends_what_the_coordinator_does(secured, place):
    with User(secured, admin={"cluster": True}).wire() as wire:
        epoch = wire.control(ROUTER, control.GetMetadata()).coordinator_epoch
        journal = produce.encode_coordinator_request(epoch, [(place, batch())])
        assert isinstance(wire.ask(Kind.COORDINATOR_PRODUCE, SHARD, journal), mq.Unauthorized)
        enrol = control.AddPartitionsOnLeader(epoch, 1, 1, (place,))
        assert isinstance(wire.control(SHARD, enrol), mq.Unauthorized)
