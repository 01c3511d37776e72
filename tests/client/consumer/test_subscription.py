"""Topics that come and go under a consumer, with a group and without."""

import re
from contextlib import ExitStack

import pytest

import mq
from tests.client.consumer.members import take
from tests.secured import User, root
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


@pytest.fixture(params=["in a group", "alone"])
def reader(request, cluster, group):
    with ExitStack() as readers:
        options = {"group": group} if request.param == "in a group" else {}
        yield lambda *topics, **more: readers.enter_context(
            mq.Consumer(cluster.servers, topics, **options, **more)
        )


def values(consumer, count):
    return sorted(record.value for record in take(consumer, count))


def send(cluster, name, value):
    with mq.Producer(cluster.servers) as producer:
        producer.send(name, value)


def test_a_deleted_topic_stops_no_other_and_its_successor_is_read_whole(
    cluster, reader, new_topic, admin, caplog
):
    doomed, kept = new_topic(2), new_topic()
    consumer = reader(doomed, kept, start="latest")
    consumer.assignment()
    send(cluster, doomed, b"old")
    assert values(consumer, 1) == [b"old"]
    admin.delete_topic(doomed)
    eventually(lambda: not consumer.poll(0.05) and consumer.assignment() == {(kept, 0)})
    send(cluster, kept, b"kept")
    assert values(consumer, 1) == [b"kept"]
    eventually(lambda: f"Topic {doomed!r} is gone" in caplog.text)
    admin.create_topic(doomed)
    send(cluster, doomed, b"new")
    assert values(consumer, 1) == [b"new"]


def test_a_member_commits_and_joins_again_without_its_deleted_topic(
    cluster, filled, join, admin, group, committed
):
    doomed, kept = filled(1), filled(1)
    member = join([doomed, kept], commit="manual", max_poll_interval=3)
    take(member, 2)
    admin.delete_topic(doomed)
    member.commit()
    assert committed() == [1]
    eventually(lambda: not admin.describe_group(group).members)
    send(cluster, kept, b"later")
    assert values(member, 1) == [b"later"]


def test_a_pattern_takes_topics_as_they_come_and_go(cluster, reader, topic, admin):
    stem = topic()
    for name in f"{stem}.a", f"{stem}.ab", f"x{stem}.a":
        admin.create_topic(name)
    consumer = reader(pattern=rf"{stem}\.\w|__.*", start="latest")
    assert consumer.assignment() == {(f"{stem}.a", 0)}
    admin.delete_topic(f"{stem}.a")
    eventually(lambda: not (consumer.poll(0.05) or consumer.assignment()))
    admin.create_topic(f"{stem}.b")
    send(cluster, f"{stem}.b", b"first")
    assert values(consumer, 1) == [b"first"]
    with pytest.raises(mq.InvalidConfig, match="is read by this consumer"):
        consumer.run(print, dead_letter=f"{stem}.d")


def test_a_pattern_that_matches_nothing_says_so(reader, caplog):
    assert list(reader(pattern=re.compile("nothing-*"), until="end")) == []
    eventually(lambda: "matches 'nothing-*' yet" in caplog.text)


@pytest.mark.parametrize("in_group", [True, False])
def test_a_pattern_leaves_out_what_the_client_may_not_read(secured, topic, in_group):
    readable, writable, hidden, group = topic(), topic(), topic(), topic()
    with root(secured) as admin:
        for name in readable, writable, hidden:
            admin.create_topic(name)
    user = User(secured, read={"topics": readable, "groups": group}, write={"topics": writable})
    with user.consumer(None, pattern=".*", group=group if in_group else None) as consumer:
        assert consumer.assignment() == {(readable, 0)}
        with root(secured) as admin:
            admin.add_acl(user.name, "read", topics=hidden)
            admin.remove_acl(user.name, "read", topics=readable)
        eventually(
            lambda: not consumer.poll(0.05) and consumer.assignment() == {(hidden, 0)},
            ignoring=(mq.Unauthorized,),
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pattern": "*"}, "not a regular expression"),
        ({"pattern": b"t"}, "is a regular expression"),
        ({"pattern": "t", "topics": "t"}, "Leave out"),
        ({"pattern": "t", "partitions": [0]}, "Leave out"),
    ],
)
def test_a_bad_pattern_is_refused(options, words):
    with pytest.raises(mq.InvalidConfig, match=words):
        mq.Consumer(**options)


def test_the_offsets_of_one_topic_are_dropped_once_nobody_reads_it(filled, join, admin, group):
    dropped, kept = filled(2), filled(3)
    with join([dropped, kept]) as both:
        take(both, 5)
        with pytest.raises(mq.GroupInUse, match="read topic"):
            admin.delete_group_offsets(group, dropped)
    join(kept).assignment()
    assert admin.delete_group_offsets(group, dropped) == {0: 2}
    assert [(p.topic, p.committed) for p in admin.describe_group(group).partitions] == [(kept, 3)]
    with pytest.raises(mq.UnknownTopic, match="no offsets"):
        admin.delete_group_offsets(group, dropped)
