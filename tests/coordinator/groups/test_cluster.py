"""Groups on real nodes, over the raw wire."""

import uuid
from random import Random

import msgspec
import pytest

import mq
from mq.protocol import groups
from mq.protocol.errors import Error, InvalidRequest, Unavailable
from mq.protocol.groups import (
    Commit,
    CommitOffsets,
    CommittedOffset,
    GroupHeartbeat,
    JoinGroup,
    MemberIdentity,
)
from mq.protocol.wire import COORDINATOR, Kind
from mq.testing import Cluster
from tests.waiting import eventually
from tests.wire_client import WireClient


def ask(client, request):
    reply = client.ask(Kind.CONTROL, COORDINATOR, msgspec.json.encode(request))
    if isinstance(reply, Error):
        raise reply
    return request.decode_reply(reply)


def insist(client, request):
    return eventually(lambda: [ask(client, request)], ignoring=(Unavailable,))[0]


def joining(group, topic):
    return JoinGroup(MemberIdentity(group, uuid.uuid4().hex), "test", (topic,), 60_000, 60_000)


def committing(sender, ownership, offset):
    return CommitOffsets(
        sender, offset, (Commit(ownership.partition, ownership.number, CommittedOffset(offset)),)
    )


@pytest.fixture
def name(cluster, topic):
    """Of a topic with two partitions, and of a group."""
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(name := topic(), partitions=2)
    return name


def test_a_partition_passes_from_one_member_to_another_with_its_offset(cluster, name):
    first, second = joining(name, name), joining(name, name)
    with WireClient(cluster.servers) as one, WireClient(cluster.servers) as two:
        whole = insist(one, first)
        waiting = insist(two, second)
        assert (len(whole.ownerships), waiting.ownerships, waiting.awaited) == (2, (), 1)
        half = insist(one, GroupHeartbeat(first.sender, 1, whole.version, whole.version))
        (moving,) = set(whole.ownerships) - set(half.ownerships)
        assert insist(one, committing(first.sender, moving, 7)).refused == ()
        insist(one, GroupHeartbeat(first.sender, 2, half.version, half.version, wait_ms=0))
        (ownership,) = insist(two, GroupHeartbeat(second.sender, 1, waiting.version, 0)).ownerships
        assert (ownership.partition, ownership.committed) == (moving.partition, CommittedOffset(7))
        assert insist(one, committing(first.sender, moving, 8)).refused == (moving.partition,)


def test_users_can_read_the_offsets_topic_but_not_write_it(cluster, name):
    with WireClient(cluster.servers) as client:
        insist(client, joining(name, name))
    with mq.Consumer(cluster.servers, "__offsets", until="end") as consumer:
        keys = [msgspec.json.decode(record.key) for record in consumer]
    assert ["group", name] in keys
    with mq.Producer(cluster.servers) as producer, pytest.raises(Error, match="internal topic"):
        producer.send("__offsets", b"forged", key=b"key").result()


def test_mangled_requests_are_answered_and_harm_nobody(cluster, name):
    random, join = Random(0), joining(name, name)
    with WireClient(cluster.servers) as client:
        ownership = insist(client, join).ownerships[0]
        other = joining(f"{name}-mangled", name)
        samples = [
            other,
            committing(other.sender, ownership, 1),
            GroupHeartbeat(other.sender, 1, 0, 0, wait_ms=0),
            groups.LeaveGroup(other.sender),
            groups.SeekGroup(f"{name}-sought", None, 5, ((ownership.partition, 3),)),
            groups.SkipRecord(f"{name}-sought", ownership.partition, 3),
        ]
        junk = [None, -1, 1 << 80, 1.5, "", "\x00", "x" * 5000, [], [[-1, 1 << 70]], {}, True]

        def mangled(value):
            if isinstance(value, dict | list) and value and random.random() < 0.85:
                key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
                value[key] = mangled(value[key])
                return value
            return random.choice(junk)

        for _ in range(500):
            plain = msgspec.json.decode(msgspec.json.encode(random.choice(samples)))
            body = msgspec.json.encode(mangled(plain))
            assert not isinstance(client.ask(Kind.CONTROL, COORDINATOR, body), Unavailable), body
        for body in (b"", b"\x01" * 8, b"\x01" + bytes(11)):
            assert isinstance(client.ask(Kind.COORDINATOR_PRODUCE, 0, body), InvalidRequest)
        assert insist(client, committing(join.sender, ownership, 2)).refused == ()


def test_members_and_offsets_outlive_the_coordinators_node(tmp_path):
    join = joining("billing", "orders")
    with Cluster(nodes=3, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("orders")
        first = admin.describe_cluster().coordinator
        with WireClient(cluster.address(first)) as client:
            before = insist(client, join)
            insist(client, committing(join.sender, before.ownerships[0], 7))
        cluster.kill(first)
        eventually(lambda: admin.describe_cluster().coordinator != first, ignoring=(Unavailable,))
        with WireClient(cluster.address(admin.describe_cluster().coordinator)) as client:
            (ownership,) = insist(
                client, GroupHeartbeat(join.sender, 1, before.version, 0)
            ).ownerships
            assert (ownership.number, ownership.committed) == (
                before.ownerships[0].number,
                CommittedOffset(7),
            )
            assert insist(client, committing(join.sender, ownership, 8)).refused == ()
