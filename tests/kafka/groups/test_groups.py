"""The group APIs on the wire: every version, the refusals, and what mq's own tools see."""

from datetime import timedelta
from importlib import import_module
from uuid import uuid4

import pytest
from kio.schema.errors import ErrorCode

import mq
from mq.kafka.decoding import blanks
from mq.protocol.classic_groups import MAX_ASSIGNMENT_BYTES
from tests.coordinator.groups.classic_clients import assignment, subscription
from tests.kafka.raw import RawClient, coordinator_of
from tests.kafka.test_transactions import Producer
from tests.waiting import eventually

VERSIONS = {
    "join_group": range(10),
    "sync_group": range(4),
    "heartbeat": range(4),
    "leave_group": range(4),
    "offset_commit": range(2, 8),
    "offset_fetch": range(1, 8),
    "offset_delete": range(1),
    "describe_groups": range(5),
    "list_groups": range(5),
    "delete_groups": range(2),
}


def build(schema, values):
    """From plain values, less those that this version lacks."""
    fields = blanks(schema)
    for name in values.keys() & fields.keys():
        value = values[name]
        if isinstance(value, list):
            hint = schema.__dataclass_fields__[name].type
            while hasattr(hint, "__args__"):
                hint = hint.__args__[0]
            value = tuple(build(hint, each) if isinstance(each, dict) else each for each in value)
        fields[name] = value
    return schema(**fields)


class Member:
    """Speaks each API in the version `level`, or the nearest that is served."""

    def __init__(self, client, topic, level=9):
        self.client, self.topic, self.level = client, topic, level
        self.group = f"group-{uuid4().hex}"
        self.member_id, self.generation = "", -1

    def ask(self, api, **values):
        return self.client.ask(self.request(api, **values))

    def request(self, api, **values):
        version = min(max(self.level, VERSIONS[api][0]), VERSIONS[api][-1])
        module = import_module(f"kio.schema.{api}.v{version}")
        own = {
            "group_id": self.group,
            "member_id": self.member_id,
            "generation_id": self.generation,
            "generation_id_or_member_epoch": self.generation,
        }
        schema = getattr(module, api.title().replace("_", "") + "Request")
        return build(schema, own | values)

    def joining(self, **changes):
        values = {
            "session_timeout": timedelta(minutes=5),
            "rebalance_timeout": timedelta(days=24),
            "protocol_type": "consumer",
            "protocols": [{"name": "range", "metadata": subscription(self.topic)}],
        }
        return self.request("join_group", **values | changes)

    def join(self, **changes):
        joined = self.client.ask(self.joining(**changes))
        self.member_id, self.generation = joined.member_id, joined.generation_id
        return self.join(**changes) if joined.error_code == ErrorCode.member_id_required else joined

    def sync(self, data):
        shares = [{"member_id": self.member_id, "assignment": data}]
        return self.ask("sync_group", assignments=shares)

    def commit(self, *partitions, topic=None, **changes):
        keys = "partition_index", "committed_offset", "committed_metadata", "committed_leader_epoch"
        entries = [dict(zip(keys, each, strict=False)) for each in partitions]
        topics = [{"name": topic or self.topic, "partitions": entries}]
        committed = self.ask("offset_commit", topics=topics, **changes)
        return [each.error_code for each in committed.topics[0].partitions]

    def fetch(self, *numbers):
        topics = [{"name": self.topic, "partition_indexes": list(numbers)}]
        return self.ask("offset_fetch", topics=topics).topics[0].partitions

    def describe(self):
        return self.ask("describe_groups", groups=[self.group]).groups[0]

    def delete_offsets(self, *numbers):
        topics = [{"name": self.topic, "partitions": [{"partition_index": n} for n in numbers]}]
        reply = self.ask("offset_delete", topics=topics)
        return reply.error_code or [each.error_code for each in reply.topics[0].partitions]

    def delete(self):
        return self.ask("delete_groups", groups_names=[self.group]).results[0].error_code

    def listed(self, **values):
        return [g for g in self.ask("list_groups", **values).groups if g.group_id == self.group]


@pytest.fixture(scope="module")
def admin(kafka3):
    with mq.Admin(kafka3.servers) as connected:
        yield connected


@pytest.fixture(scope="module")
def topic(kafka3, admin):
    name = f"topic-{uuid4().hex}"
    admin.create_topic(name, partitions=2)
    with mq.Producer(kafka3.servers) as producer:
        for _ in range(5):
            producer.send(name, b"x", partition=0)
    admin.seek_group(name, "earliest", [name])  # Waits until groups are served.
    return name


@pytest.fixture
def member(kafka3, topic):
    with RawClient(coordinator_of(kafka3)) as client:
        yield Member(client, topic)


@pytest.mark.parametrize("level", range(10))
def test_a_group_lives_and_ends_in_every_version(member, topic, level):
    member.level, share = level, assignment([0, 1], topic)
    joined = member.join()
    assert (joined.generation_id, joined.protocol_name) == (1, "range")
    assert [(m.member_id, m.metadata) for m in joined.members] == [
        (joined.leader, subscription(topic))
    ]
    assert member.sync(share).assignment == share
    assert member.ask("heartbeat").error_code == ErrorCode.none
    assert member.commit((0, 3, "note", 7)) == [ErrorCode.none]
    stored, absent = member.fetch(0, 1)
    assert (stored.committed_offset, stored.metadata, absent.committed_offset) == (3, "note", -1)
    assert level < 6 or stored.committed_leader_epoch == 7

    group = member.describe()
    assert (group.group_state, group.protocol_data) == ("Stable", "range")
    assert [(m.client_id, m.member_assignment) for m in group.members] == [("raw", share)]
    assert [each.protocol_type for each in member.listed()] == ["consumer"]
    assert member.delete() == ErrorCode.non_empty_group

    left = member.ask("leave_group", members=[{"member_id": member.member_id}])
    assert (left.error_code, member.describe().group_state) == (ErrorCode.none, "Empty")
    assert member.ask("heartbeat").error_code == ErrorCode.unknown_member_id
    assert (member.delete(), member.delete()) == (ErrorCode.none, ErrorCode.group_id_not_found)
    assert member.describe().group_state == "Dead"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"group_id": ""}, ErrorCode.invalid_group_id),
        ({"session_timeout": timedelta(hours=1)}, ErrorCode.invalid_session_timeout),
        ({"protocols": []}, ErrorCode.inconsistent_group_protocol),
        ({"member_id": "made-up"}, ErrorCode.unknown_member_id),
        ({"group_instance_id": "a\n"}, ErrorCode.invalid_request),
        ({"protocols": [{"name": "a", "metadata": bytes(900_000)}]}, ErrorCode.message_too_large),
    ],
)
def test_a_bad_join_gets_kafkas_code_and_makes_no_group(member, changes, code):
    assert member.join(**changes).error_code == code
    assert member.listed() == []


def test_a_member_hears_each_reason_for_a_refusal(member):
    member.join(group_instance_id="a")
    assert member.commit((0, 1)) == [ErrorCode.rebalance_in_progress]
    assert member.listed(states_filter=["stable"]) == []
    assert member.sync(bytes(MAX_ASSIGNMENT_BYTES + 1)).error_code == ErrorCode.message_too_large
    assert len(member.sync(bytes(MAX_ASSIGNMENT_BYTES)).assignment) == MAX_ASSIGNMENT_BYTES
    assert [each.group_state for each in member.listed(states_filter=["stable"])] == ["Stable"]
    assert member.commit((0, 1), generation_id_or_member_epoch=0) == [ErrorCode.illegal_generation]
    replaced = member.ask("heartbeat", member_id="former", group_instance_id="a")
    assert replaced.error_code == ErrorCode.fenced_instance_id


@pytest.mark.parametrize("level", [5, 9])
def test_a_static_leader_that_restarts_leads_on_if_it_can_be_told_not_to_assign(member, level):
    former = member.join(group_instance_id="a")
    member.sync(b"share")
    member.level, member.member_id = level, ""
    joined = member.join(group_instance_id="a")
    if level == 9:
        assert (joined.leader, joined.skip_assignment) == (joined.member_id, True)
        assert (joined.protocol_type, len(joined.members)) == ("consumer", 1)
    else:
        assert (joined.leader, joined.members) == (former.member_id, ())
    assert (joined.generation_id, member.sync(b"").assignment) == (1, b"share")


def test_a_client_that_hangs_up_while_it_waits_to_join_expires(kafka3, member):
    member.join()
    with RawClient(coordinator_of(kafka3)) as client:
        other = Member(client, member.topic, level=3)
        client.send(other.joining(group_id=member.group, session_timeout=timedelta(seconds=1)))
        eventually(lambda: member.describe().group_state == "PreparingRebalance")
    eventually(lambda: len(member.describe().members) == 1)


def test_no_version_takes_an_offset_for_stable_that_a_transaction_may_change(member, topic):
    member.commit((0, 1))
    producer = Producer(member.client)
    producer.init()
    producer.add_group(member.group)
    producer.bring(member.group, (topic, 4, ""))
    assert member.fetch(0)[0].committed_offset == 1
    stable = member.ask("offset_fetch", topics=None, require_stable=True)
    assert stable.topics[0].partitions[0].error_code == ErrorCode.unstable_offset_commit
    member.level = 5
    assert member.fetch(1)[0].error_code == ErrorCode.none
    assert member.fetch(0)[0].error_code == ErrorCode.coordinator_load_in_progress
    producer.end()
    assert eventually(lambda: max(member.fetch(0)[0].committed_offset, 0)) == 4


def test_a_commit_fails_partition_by_partition(member):
    assert member.commit((0, 2, "m" * 4096), (1, 2, "m" * 4097), (2, 2), (-1, 2)) == [
        ErrorCode.none,
        ErrorCode.offset_metadata_too_large,
        ErrorCode.unknown_topic_or_partition,
        ErrorCode.unknown_topic_or_partition,
    ]
    assert member.commit((0, 2), topic="missing") == [ErrorCode.unknown_topic_or_partition]
    (everything,) = member.ask("offset_fetch", topics=None).topics
    assert [(p.partition_index, p.committed_offset) for p in everything.partitions] == [(0, 2)]


def test_a_commit_that_is_too_large_is_refused_whole_and_the_next_is_stored(admin, member):
    admin.create_topic(member.group, partitions=50)
    escaped = "\0" * 4096  # JSON takes six bytes for each.
    entries = [(number, 1, escaped) for number in range(50)]
    codes = member.commit(*entries, topic=member.group)
    assert set(codes) == {ErrorCode.invalid_commit_offset_size}
    assert member.listed() == []
    assert member.commit(entries[0], topic=member.group) == [ErrorCode.none]
    admin.delete_topic(member.group)


def test_offsets_are_deleted_once_no_member_reads_their_topic(member):
    assert member.delete_offsets(0) == ErrorCode.group_id_not_found
    member.commit((0, 1), (1, 1))
    member.join()
    assert member.delete_offsets(0) == [ErrorCode.group_subscribed_to_topic]
    member.ask("leave_group", members=[{"member_id": member.member_id}])
    assert member.delete_offsets(0, 2) == [ErrorCode.none, ErrorCode.unknown_topic_or_partition]
    assert [each.committed_offset for each in member.fetch(0, 1)] == [-1, 1]


def test_only_the_coordinators_node_serves_and_lists_a_group(kafka3, member):
    member.commit((0, 1))
    coordinator, listed = coordinator_of(kafka3), 0
    for address in map(kafka3.kafka_address, (1, 2, 3)):
        with RawClient(address) as member.client:
            listed += len(member.listed())
            if address != coordinator:
                codes = {member.join().error_code, member.fetch(0)[0].error_code, member.delete()}
                codes |= {*member.commit((0, 2)), member.describe().error_code}
                assert codes == {ErrorCode.not_coordinator}
    assert listed == 1


def test_each_side_describes_and_resumes_the_others_group(kafka3, admin, member, topic):
    member.join()
    member.sync(assignment([0, 1], topic))
    member.commit((0, 3))
    group = admin.describe_group(member.group)
    assert (group.kind, [each.name for each in group.members]) == ("kafka", ["raw@127.0.0.1"])
    owner = member.member_id
    assert [(p.partition, p.lag, p.member) for p in group.partitions] == [
        (0, 2, owner),
        (1, 0, owner),
    ]
    with (
        pytest.raises(mq.GroupInUse, match="Kafka clients"),
        mq.Consumer(kafka3.servers, topic, group=member.group) as consumer,
    ):
        next(iter(consumer))
    member.ask("leave_group", members=[{"member_id": owner}])

    member.member_id = ""
    with mq.Consumer(kafka3.servers, topic, group=member.group) as consumer:
        assert next(iter(consumer)).offset == 3
        assert member.join().error_code == ErrorCode.inconsistent_group_protocol
        (native,) = member.describe().members
        assert native.member_assignment.startswith(assignment([0, 1], topic))
    assert member.fetch(0)[0].committed_offset == 4
