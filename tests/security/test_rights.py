"""What rules let the SDK do, and how it fails without them."""

import asyncio

import pytest

import mq
from mq.protocol import fetch
from mq.protocol.wire import Kind
from mq.records import read_header
from tests.secured import NO_TIMEOUT, User, batch, root


@pytest.fixture
def admin(secured):
    with root(secured) as admin:
        yield admin


@pytest.fixture
def name(admin, topic):
    """Of a new topic, and for any group or transactional id of the test."""
    admin.create_topic(name := topic())
    return name


def test_a_pipeline_runs_on_the_least_rights(secured, admin, name, topic):
    admin.create_topic(out := topic())
    source = User(secured, write={"topics": name})
    worker = User(
        secured,
        read={"topics": name, "groups": name},
        write={"topics": out, "transactional_ids": f"{name}-*"},
    )
    with source.producer() as producer:
        producer.send(name, b"in")
    with (
        worker.consumer(name, group=name, commit="manual") as consumer,
        worker.producer(transactional_id=f"{name}-1") as producer,
    ):
        (record,) = consumer.poll(NO_TIMEOUT)
        with producer.transaction(consumer):
            producer.send(out, record.value.upper())
    with User(secured, read={"topics": out}).consumer(out) as consumer:
        assert [record.value for record in consumer.poll(NO_TIMEOUT)] == [b"IN"]
    assert admin.describe_group(name).partitions[0].committed == 1


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_denied_send_fails_for_good_and_the_next_works_once_allowed(
    secured, admin, name, transport
):
    user = User(secured, read={"topics": name})
    admin.add_acl(user.name, "write", topics="another")
    with user.producer(transport=transport) as producer:
        error = producer.send(name, b"denied").exception()
        assert isinstance(error, mq.Unauthorized)
        assert not error.maybe_written
        assert f"mq acl add {user.name} write --topic {name}" in str(error)
        admin.add_acl(user.name, "write", topics=name)
        assert producer.send(name, b"allowed").result().offset == 0


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("loss", ["rule", "key"])
def test_a_running_consumer_raises_when_it_loses_its_right(
    secured, admin, name, loss, grouped, transport
):
    user = User(secured, read={"topics": name, "groups": name})
    options = {"group": name, "commit": "manual"} if grouped else {}
    with (
        mq.Producer(secured.servers, credentials=secured.credentials) as producer,
        user.consumer(name, transport=transport, **options) as consumer,
    ):
        producer.send(name, b"before").result()
        assert len(consumer.poll(NO_TIMEOUT)) == 1
        if loss == "key":
            admin.revoke_key(user.name)
        else:
            admin.remove_acl(user.name, "read", topics=name)
        producer.send(name, b"after").result()
        with pytest.raises(mq.Unauthorized):
            consumer.poll(NO_TIMEOUT)


def test_a_topic_without_a_right_looks_the_same_whether_or_not_it_exists(secured, name):
    with User(secured).admin() as admin:
        for asked in (name, "missing"):
            with pytest.raises(mq.Unauthorized, match=f"name '.+' has no right on topic '{asked}'"):
                admin.describe_topic(asked)


def test_joining_a_group_needs_read_on_it_and_on_its_topics(secured, name):
    for rights in (
        {"read": {"topics": name}},
        {"read": {"groups": name}, "write": {"topics": name}},
    ):
        consumer = User(secured, **rights).consumer(name, group=name)
        with consumer, pytest.raises(mq.Unauthorized, match="no read right"):
            consumer.poll(NO_TIMEOUT)


def test_a_transaction_cannot_commit_the_offsets_of_anothers_group(secured, admin, name):
    user = User(secured, admin={"topics": name, "transactional_ids": name})
    with (
        mq.Producer(secured.servers, credentials=secured.credentials) as source,
        mq.Consumer(
            secured.servers, name, group=name, commit="manual", credentials=secured.credentials
        ) as consumer,
        user.producer(transactional_id=name) as producer,
    ):
        source.send(name, b"in").result()
        assert consumer.poll(NO_TIMEOUT)
        aborted = pytest.raises(
            mq.TransactionAborted, match=r"name '.+' has no read right on group"
        )
        with aborted, producer.transaction(consumer):
            producer.send(name, b"out")
    assert admin.describe_group(name).partitions[0].committed == 0


def test_a_writer_cannot_use_anothers_producer_id(secured, name):
    victim, rival = (User(secured, admin={"topics": name}) for _ in range(2))
    with victim.producer() as producer, rival.wire() as wire:
        producer.send(name, b"first").result()
        ((_, records),) = fetch.decode_reply(wire.ask(Kind.FETCH, 0, wire.fetch_body(name)))
        producer_id = read_header(records.batches).producer_id
        (result,) = wire.produce(name, batch(producer_id, epoch=100, sequence=0))
        assert isinstance(result, mq.Unauthorized)
        assert producer.send(name, b"second").result().offset == 1


def test_a_transactional_id_passes_from_one_name_to_another(secured, name):
    for offset in (0, 2):
        user = User(secured, write={"topics": name, "transactional_ids": name})
        with user.producer(transactional_id=name) as producer, producer.transaction():
            assert producer.send(name, b"value").result().offset == offset


def test_lists_and_descriptions_show_only_what_a_key_has_a_right_on(secured, admin, name, topic):
    admin.create_topic(hidden := topic())
    for group in (name, hidden):
        admin.seek_group(group, "earliest", [name, hidden])
    with User(secured, read={"topics": name, "groups": name}).admin() as limited:
        assert limited.list_topics(internal=True) == [name]
        assert [(each.name, each.topics) for each in limited.summarize_groups()] == [
            (name, (name,))
        ]
        assert [each.topic for each in limited.describe_group(name).partitions] == [name]


def test_a_mistyped_group_suggests_only_those_that_the_key_may_see(secured, admin, name):
    admin.seek_group(hidden := f"{name}-hidden", "earliest", name)
    with pytest.raises(mq.UnknownGroup, match=hidden):
        admin.describe_group(asked := f"{name}-hidde")
    with User(secured, read={"groups": asked}).admin() as limited:
        with pytest.raises(mq.UnknownGroup) as raised:
            limited.describe_group(asked)
        assert hidden not in str(raised.value)


def test_a_key_lists_only_its_own_transactions(secured, name):
    own, other = (
        User(secured, write={"topics": name, "transactional_ids": name + n}) for n in "12"
    )
    with own.producer(transactional_id=f"{name}1") as producer, producer.transaction():
        producer.send(name, b"value").result()
        for user, listed in (own, [f"{name}1"]), (other, []):
            with user.admin() as admin:
                assert [each.transactional_id for each in admin.list_transactions()] == listed


def test_read_on_the_cluster_describes_everything_but_reads_nothing(secured, name):
    watcher = User(secured, read={"cluster": True})
    with watcher.admin() as admin, watcher.consumer(name) as consumer:
        assert admin.describe_topic(name).partitions[0].end_offset == 0
        assert admin.describe_coordinator().store_error is None
        with pytest.raises(mq.Unauthorized):
            admin.list_principals()
        with pytest.raises(mq.Unauthorized):
            consumer.poll(NO_TIMEOUT)


def test_a_groups_operator_unsticks_it_without_seeing_its_records(secured, admin, name):
    with mq.Producer(secured.servers, credentials=secured.credentials) as producer:
        producer.send(name, b"secret")
    admin.seek_group(name, "earliest", name)
    with User(secured, read={"cluster": True}, write={"groups": name}).admin() as operator:
        assert operator.describe_group(name).partitions[0].lag == 1
        assert operator.skip_record(name, name, 0, 0) is None
        assert operator.describe_group(name).partitions[0].lag == 0


def test_admin_on_a_prefix_manages_those_topics_alone(secured, name):
    with User(secured, admin={"topics": f"{name}.*"}).admin() as admin:
        admin.create_topic(own := f"{name}.a")
        admin.add_partitions(own, 2)
        admin.delete_topic(own)
        with pytest.raises(mq.Unauthorized):
            admin.create_topic(f"{name}-b")


def test_a_key_has_one_name_and_a_name_a_bounded_number_of_rules(secured, admin):
    user = User(secured)
    (principal,) = admin.list_principals(user.name)
    with pytest.raises(mq.InvalidConfig, match="a key has one name"):
        admin.allow_key("another", principal.keys[0])
    with pytest.raises(mq.InvalidConfig, match="above the limit of 1,000"):
        admin.add_acl(user.name, "read", topics=[f"t{n}" for n in range(1001)])
    assert admin.list_principals(user.name) == [principal]


def test_the_asyncio_clients_take_credentials_from_the_environment(secured, name, monkeypatch):
    user = User(secured, admin={"topics": name})
    monkeypatch.setenv("MQ_CREDENTIALS", user.file)

    async def run():
        async with (
            mq.aio.Admin(secured.servers) as admin,
            mq.aio.Producer(secured.servers) as producer,
            mq.aio.Consumer(secured.servers, name) as consumer,
        ):
            await (await producer.send(name, b"value"))
            return (await admin.whoami()).name, (await consumer.poll(NO_TIMEOUT))[0].value

    assert asyncio.run(run()) == (user.name, b"value")
