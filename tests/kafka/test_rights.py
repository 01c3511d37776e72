"""Every API that the listener offers, asked with and without each right that it needs."""

import uuid
from dataclasses import fields, is_dataclass
from datetime import timedelta
from typing import NamedTuple

import pytest
from kio.index import load_request_schema
from kio.schema.errors import ErrorCode
from kio.schema.index import api_key_map

from mq.kafka.decoding import blanks
from tests.kafka.certificates import Holder
from tests.kafka.raw import coordinator_of, encode, leader_of
from tests.secured import batch, root
from tests.waiting import eventually

KEYS = {name: key for key, name in api_key_map.items()}
TOPIC, GROUP, ID = "topics", "groups", "transactional_ids"
DENIALS = {
    TOPIC: ErrorCode.topic_authorization_failed,
    GROUP: ErrorCode.group_authorization_failed,
    ID: ErrorCode.transactional_id_authorization_failed,
    "cluster": ErrorCode.cluster_authorization_failed,
}
SHORT_OF = {"see": (), "read": ("write",), "write": ("read",), "admin": ("read", "write")}
MINUTE = timedelta(minutes=1)
FACTS = {
    "timeout": MINUTE,
    "session_timeout": 10 * MINUTE,
    "rebalance_timeout": MINUTE,
    "transaction_timeout": 10 * MINUTE,
    "acks": -1,
    "records": batch(),
    "num_partitions": 1,
    "replication_factor": 1,
    "count": 2,
    "resource_type": 2,
    "configuration_keys": None,
    "replica_id": -1,
    "partition_max_bytes": 1000,
    "timestamp": -1,
    "forgotten_topics_data": (),
    "protocol_type": "test",
    "committed_offset": 1,
    "offset": 1,
    "committed": True,
    "partition_indexes": (0,),
}
NAMING = ("name", "topic", "resource_name", "key", "group_id", "transactional_id")
LEARNED = ("member_id", "generation_id", "producer_id", "producer_epoch")


class Step(NamedTuple):
    api: str
    needs: tuple = ()
    """Rights and what they are on, in the order in which they are checked."""

    facts: tuple = ()
    at: str = "coordinator"
    denial: ErrorCode | None = None
    versions: range = range(100)


def step(api, *needs, at="coordinator", denial=None, versions=range(100), **facts):
    return Step(api, needs, tuple(facts.items()), at, denial, versions)


ADMIN, SEE_TOPIC, READ, WRITE = (
    ("admin", TOPIC),
    ("see", TOPIC),
    ("read", TOPIC),
    ("write", TOPIC),
)
MEMBER, SEE_GROUP, TRANSACT = ("read", GROUP), ("see", GROUP), ("write", ID)
SETTING = {"name": "segment.ms", "value": "90000"}
LIFE = (
    # Of a topic, a group and a transactional id with one name. A request that got through
    # would find its member, its producer or its records, and so would have its effect.
    step("api_versions"),
    step("create_topics", ADMIN, assignments=(), configs=(), validate_only=True),
    step("create_topics", ADMIN, at="standby", assignments=(), configs=()),
    step("metadata", SEE_TOPIC),
    step("alter_configs", ADMIN, configs=SETTING, validate_only=True),
    step("alter_configs", ADMIN, at="standby", configs=SETTING),
    step("incremental_alter_configs", ADMIN, at="standby", configs=SETTING | {"value": "80000"}),
    step("describe_configs", SEE_TOPIC),
    step("describe_configs", ("see", "cluster"), resource_type=4, resource_name=""),
    step("create_partitions", ADMIN, assignments=None, validate_only=True),
    step("create_partitions", ADMIN, at="standby", assignments=None),
    step("init_producer_id", WRITE, denial=DENIALS["cluster"], transactional_id=None),
    step("produce", WRITE, at="leader", versions=range(3, 100), transactional_id=None),
    step("fetch", READ, at="leader"),
    step("list_offsets", SEE_TOPIC, at="leader"),
    step("offset_for_leader_epoch", SEE_TOPIC, at="leader"),
    step("find_coordinator", SEE_GROUP),
    step("join_group", MEMBER),
    step("sync_group", MEMBER),
    step("heartbeat", MEMBER),
    step("offset_commit", MEMBER, READ, committed_offset=0),
    step("offset_fetch", SEE_GROUP, SEE_TOPIC),
    step("describe_groups", SEE_GROUP),
    step("list_groups"),
    step("find_coordinator", ("see", ID), versions=range(1, 100), key_type=1),
    step("init_producer_id", TRANSACT, producer_id=-1, producer_epoch=-1),
    step("add_partitions_to_txn", TRANSACT, WRITE),
    step("add_offsets_to_txn", TRANSACT, MEMBER),
    step("txn_offset_commit", TRANSACT, MEMBER, READ),
    step("end_txn", TRANSACT),
    step("leave_group", MEMBER),
    step("offset_delete", ("admin", GROUP), READ),
    step("delete_groups", ("admin", GROUP)),
    step("delete_records", ADMIN, at="leader"),
    step("delete_topics", ADMIN, at="standby"),
)


def build(schema, facts):
    """Each field has the fact of its name, and each list of structures one entry."""
    values = blanks(schema)
    for field in fields(schema):
        name = field.name.removeprefix("v3_and_below_").removesuffix("_or_member_epoch")
        entry, fact = entry_of(field.type), facts.get(name, {})
        if fact != {} and not isinstance(fact, dict):
            values[field.name] = fact
        elif entry:
            values[field.name] = (build(entry, facts | fact),)
        elif name == "partitions":
            values[field.name] = (0,)
    return schema(**values)


def entry_of(hint):
    if is_dataclass(hint):
        return hint
    return next(filter(None, map(entry_of, getattr(hint, "__args__", ()))), None)


def request_of(api, version, name, **facts):
    names = dict.fromkeys(NAMING, name) | dict.fromkeys(
        ("groups", "groups_names", "topic_names"), (name,)
    )
    return build(load_request_schema(KEYS[api], version), FACTS | names | facts)


def codes_in(reply):
    if isinstance(reply, tuple):
        return {code for each in reply for code in codes_in(each)}
    if is_dataclass(reply):
        return codes_in(tuple(getattr(reply, field.name) for field in fields(reply)))
    return {reply} if isinstance(reply, ErrorCode) and reply else set()


def rule(right, resource, name):
    right = "read" if right == "see" else right
    return right, resource, True if resource == "cluster" else name


class Scene:
    def __init__(self, cluster, authority, admin):
        self.cluster, self.admin = cluster, admin
        self.name = f"secret-{uuid.uuid4().hex[:8]}"
        self.user, self.stranger = Holder(cluster, authority), Holder(cluster, authority)
        self.learned = {}
        self._coordinator = coordinator_of(cluster)
        self._clients = {}
        offer = self.client(self.stranger).ask(request_of("api_versions", 0, "")).api_keys
        self.versions = {
            api_key_map[each.api_key]: range(each.min_version, each.max_version + 1)
            for each in offer
        }

    def close(self):
        for client in self._clients.values():
            client.close()

    def client(self, holder, at="coordinator"):
        """Connections stay open, so that each change of rules has to reach them."""
        if (holder, at) not in self._clients:
            address = self._coordinator
            if at == "leader":
                address = leader_of(self.cluster, self.name)
            elif at == "standby":
                (address,) = set(self.cluster.kafka_servers.split(",")) - {address}
            self._clients[holder, at] = holder.connect(address)
        return self._clients[holder, at]

    def ask(self, holder, step, version=None, name=None):
        version = self.versions[step.api][-1] if version is None else version
        facts = self.learned | dict(step.facts)
        request = request_of(step.api, version, name or self.name, **facts)
        return self.client(holder, step.at).ask(request)

    def take(self, step):
        """As the user, who has to succeed. Internal topics are made on first use."""

        def succeeds():
            reply = self.ask(self.user, step)
            self.learned |= {key: getattr(reply, key) for key in LEARNED if hasattr(reply, key)}
            codes = codes_in(reply)
            assert all(c.retriable or c.name == "member_id_required" for c in codes), (step, codes)
            return not codes

        eventually(succeeds)

    def live_until(self, api):
        self.user.set_rules(
            self.admin, *(("admin", each, self.name) for each in (TOPIC, GROUP, ID))
        )
        for each in LIFE[: [each.api for each in LIFE].index(api)]:
            if ("see", "cluster") not in each.needs:
                self.take(each)

    def state(self):
        admin, name = self.admin, self.name
        topic = name in admin.list_topics() and admin.describe_topic(name)
        group = name in admin.list_groups() and admin.describe_group(name)
        return (
            topic and (topic.config, [(p.start_offset, p.end_offset) for p in topic.partitions]),
            group and (len(group.members), [p.committed for p in group.partitions]),
            [
                (each.state, each.partitions)
                for each in admin.list_transactions()
                if each.transactional_id == name
            ],
        )


@pytest.fixture
def scene(kafka_tls, authority):
    with root(kafka_tls) as admin:
        made = Scene(kafka_tls, authority, admin)
        yield made
        made.close()


def test_each_api_takes_its_rights_and_does_and_tells_nothing_without_them(scene):
    assert {each.api for each in LIFE} == set(scene.versions)
    admin, name, user = scene.admin, scene.name, scene.user
    elsewhere = [("admin", each, "elsewhere*") for each in (TOPIC, GROUP, ID)]
    unknown = name.replace("secret", "absent")
    for each in LIFE:
        before = scene.state()
        rules = [rule(*need, name) for need in each.needs]
        denials = [each.denial or DENIALS[resource] for _, resource in each.needs]
        for version in set(scene.versions[each.api]).intersection(each.versions):
            reply = scene.ask(scene.stranger, each, version)
            assert codes_in(reply) == set(denials[:1]), (each, version)
            if each.needs:
                absent = encode(scene.ask(scene.stranger, each, version, unknown))
                assert encode(reply) == absent.replace(b"absent", b"secret"), (each, version)
            else:
                assert b"secret" not in encode(reply)
        for lacking, (right, resource) in enumerate(each.needs):
            near = [(short, resource, name) for short in SHORT_OF[right]]
            near += [] if each.denial else elsewhere
            near += [] if right == "see" else [("read", "cluster", True)]
            user.set_rules(admin, *rules[:lacking], *rules[lacking + 1 :], *near)
            assert codes_in(scene.ask(user, each)) == {denials[lacking]}, (each, right, resource)
        assert scene.state() == before, each
        user.set_rules(admin, *rules)
        scene.take(each)
        if each.api == "end_txn":  # The markers follow its reply.
            eventually(lambda: scene.state()[1:] == ((1, [1]), []))
            eventually(lambda: admin.describe_topic(name).partitions[0].end_offset == 2)


def test_lists_leave_out_the_topics_and_groups_that_a_name_may_not_see(scene):
    scene.live_until("offset_fetch")
    lists = [step("metadata", topics=None), step("offset_fetch", topics=None), step("list_groups")]

    def mentions(holder):
        return [encode(scene.ask(holder, each)).count(scene.name.encode()) for each in lists]

    assert mentions(scene.user) == [1, 1, 1]
    assert mentions(scene.stranger) == [0, 0, 0]
    scene.stranger.set_rules(scene.admin, ("read", GROUP, scene.name))
    assert mentions(scene.stranger) == [0, 0, 1]


def test_a_writer_cannot_use_anothers_producer_id_or_transaction(scene):
    scene.live_until("add_offsets_to_txn")
    producer = scene.learned["producer_id"], scene.learned["producer_epoch"]
    rival, before = scene.stranger, scene.state()
    rival.set_rules(scene.admin, ("write", TOPIC, scene.name), ("write", ID, "rival"))
    for transactional_id in (None, "rival", scene.name):
        for epoch in (producer[1], producer[1] + 1):
            records = batch(producer[0], epoch, 0)
            forged = step(
                "produce", at="leader", records=records, transactional_id=transactional_id
            )
            assert codes_in(scene.ask(rival, forged)) == {DENIALS[TOPIC]}
    for api in ("add_partitions_to_txn", "end_txn"):
        reply = scene.ask(rival, step(api, transactional_id="rival"))
        assert codes_in(reply) == {ErrorCode.invalid_producer_id_mapping}
    own = scene.ask(rival, step("init_producer_id", transactional_id="rival"))
    assert own.producer_id != producer[0]
    assert scene.state() == before
    scene.take(step("end_txn"))


def test_not_even_the_clusters_administrator_can_change_an_internal_topic(scene):
    scene.live_until("offset_fetch")
    scene.user.set_rules(scene.admin, ("admin", "cluster", True))
    with scene.user.connect(leader_of(scene.cluster, "__offsets")) as client:
        for api, version in (("produce", 8), ("delete_records", 1), ("delete_topics", 3)):
            assert codes_in(client.ask(request_of(api, version, "__offsets"))), api


def test_a_waiting_fetch_gets_nothing_that_is_written_after_its_right_is_gone(scene):
    scene.live_until("produce")
    reader = scene.stranger
    reader.set_rules(scene.admin, ("read", TOPIC, scene.name))
    client = scene.client(reader, "leader")
    client.send(request_of("fetch", 11, scene.name, max_wait=MINUTE, min_bytes=1))
    reader.set_rules(scene.admin)
    scene.take(step("produce", at="leader", transactional_id=None))
    reply = client.receive()
    assert codes_in(reply) == {DENIALS[TOPIC]}
    assert b"value" not in encode(reply)
