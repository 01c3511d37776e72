"""`Admin` on a real node, its retries on a script, and the arguments that all clients take."""

import inspect
from types import SimpleNamespace

import msgspec
import pytest

import mq
from mq.client.admin import topics
from mq.client.admin.steps import CHECKED, run_checks
from mq.protocol.errors import NotCoordinator
from mq.testing.ports import reserved_port
from mq.transport.keys import Key
from tests.client.scripted_cluster import ScriptedCluster


def test_a_topic_is_created_changed_described_and_deleted(admin, producer, topic):
    name = topic()
    admin.create_topic(name, 2, config={"retention.ms": "1h", "segment.bytes": 1 << 20})
    admin.alter_topic(name, {"segment.bytes": None, "unclean.leader.election.enable": True})
    admin.add_partitions(name, 3)
    producer.send(name, b"x", partition=2).result()

    described = admin.describe_topic(name)
    assert described.config["retention.ms"] == 3_600_000
    assert described.config["segment.bytes"] == 1 << 30
    assert described.config["unclean.leader.election.enable"] is True
    assert [p.end_offset for p in described.partitions] == [0, 0, 1]
    last = described.partitions[2]
    assert (last.leader, last.replicas, last.isr, last.start_offset) == (1, [1], [1], 0)
    assert last.size_bytes > 0
    assert name in admin.list_topics()

    admin.delete_topic(name)
    assert name not in admin.list_topics()
    with pytest.raises(mq.UnknownTopic, match=name):
        admin.describe_topic(name)


def test_a_name_is_taken_only_once(admin, new_topic):
    name = new_topic()
    with pytest.raises(mq.TopicExists):
        admin.create_topic(name)
    admin.create_topic(name, partitions=5, exist_ok=True)
    assert len(admin.describe_topic(name).partitions) == 1


def test_the_cluster_and_its_coordinator_are_described(admin, cluster):
    described = admin.describe_cluster()
    assert [(n.id, n.address, n.alive) for n in described.nodes] == [(1, cluster.servers, True)]
    assert described.coordinator == 1
    assert admin.describe_coordinator().store_error is None


def test_a_request_follows_the_coordinator_and_stays_the_same():
    script = ScriptedCluster()
    task = script.start(run_checks(topics.create_topic(script.session, "t", 1, None, {}, False)))
    first = script.expect()
    script.run(0.1)
    script.change(coordinator=2)
    first.refuse(NotCoordinator("standby"))
    second = script.expect()
    script.change(coordinator=3)
    third = script.expect(within=0.5)
    assert [(r.node, r.frames) for r in (second, third)] == [(2, first.frames), (3, first.frames)]
    third.reply(msgspec.json.encode({}))
    assert task.result() is True


def test_a_partition_without_a_leader_is_described_without_offsets():
    script = ScriptedCluster(leaders=(1, None))
    described = script.start(run_checks(topics.describe_topic(script.session, "t"))).result()
    assert [partition.end_offset for partition in described.partitions] == [0, None]


def test_servers_come_from_the_environment_and_one_that_works_is_enough(cluster, monkeypatch):
    with reserved_port() as port:
        monkeypatch.setenv("MQ_SERVERS", f" 127.0.0.1:{port}, {cluster.servers},")
        with mq.Admin() as admin:
            assert admin.describe_cluster().coordinator == 1


def test_no_broker_gives_one_line_with_the_address_and_the_fix():
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        with (
            mq.Admin(address, timeout=0.1) as admin,
            mq.Producer(address, timeout=0.1) as producer,
            mq.Consumer(address, "t", timeout=0.1) as consumer,
        ):
            for call in admin.list_topics, lambda: producer.send("t", b""), consumer.poll:
                with pytest.raises(mq.Unavailable, match=rf"^[^\n]*{address}[^\n]*mq serve[^\n]*$"):
                    call()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda s: mq.Admin("http://x"), "not an address"),
        (lambda s: mq.Admin([]), "empty"),
        (lambda s: mq.Admin(s, timeout=float("nan")), "timeout"),
        (lambda s: mq.Admin(s, transport="udp"), "'tcp'"),
        (lambda s: mq.Admin(s, credentials="key"), "Cannot read the key file"),
        (lambda s: mq.Admin(s).create_topic("../x"), "not a topic name"),
        (lambda s: mq.Admin(s).create_topic("x", 0), "partitions"),
        (lambda s: mq.Admin(s).create_topic("x", config={"retention": 1}), "retention.ms"),
        (lambda s: mq.Producer(s, acks=2), "acks"),
        (lambda s: mq.Producer(s, compression="zip"), "lz4"),
        (lambda s: mq.Producer(s, linger=-1), "linger"),
        (lambda s: mq.Producer(s).send("a b", b""), "not a topic name"),
        (lambda s: mq.Producer(s).send("x", b"", timestamp=1.5), "timestamp"),
        (lambda s: mq.Producer(s).send("x", b"", partition=-1), "partition"),
        (lambda s: mq.Consumer(s), "topics"),
        (lambda s: mq.Consumer(s, "x", start="first"), "earliest"),
        (lambda s: mq.Consumer(s, "x", until="latest"), "'end'"),
        (lambda s: mq.Consumer(s, "x", on_data_loss="skip"), "'raise'"),
    ],
)
def test_a_bad_argument_is_named(cluster, make, words):
    with pytest.raises(mq.InvalidConfig, match=words):
        make(cluster.servers)


def test_every_public_name_can_be_imported():
    assert all(getattr(mq, name).__name__ == name for name in mq.__all__)


@pytest.mark.parametrize("name", [name for name in vars(mq.Admin) if not name.startswith("_")])
def test_every_call_ends_its_checks_before_it_uses_the_session(name):
    assert name in vars(mq.aio.Admin)
    if name == "close":
        return
    call = getattr(mq.Admin, name).__wrapped__
    given = dict.fromkeys(["name", "group", "topic", "transactional_id"], "a")
    given |= {"config": {}, "to": 0, "rights": "read", "cluster": True}
    given |= {"public_key": Key.generate().public, "replicas": 1, "throttle": 1}
    given |= dict.fromkeys(["total", "partition", "offset", "node", "nodes"], 1)
    given |= {"replicas": [1]} if name == "move_replicas" else {}
    wanted = {each: given[each] for each in inspect.signature(call).parameters if each in given}
    assert next(call(SimpleNamespace(key=None), **wanted)) == CHECKED


def test_an_argument_of_the_wrong_type_leaves_the_client_usable(admin):
    with pytest.raises(TypeError):
        admin.remove_acl("billing", "read", topics=5)
    assert admin.describe_cluster().nodes
