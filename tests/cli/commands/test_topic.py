import pytest

from mq import Producer
from mq.client.admin import alter_preview
from tests.waiting import eventually


def test_a_topic_is_created_listed_altered_grown_and_described(mq, admin, topic):
    name = topic()
    created = mq("topic", "create", name, "-p", 2, "-c", "retention.ms=3d", "-c", "segment.ms=1h")
    assert (created.code, created.out) == (0, b"")
    assert {"name": name, "partitions": 2, "replicas": 1} in mq("topic", "list", "--json").json()

    altered = mq("topic", "alter", name, "-c", "retention.bytes=1GiB", "--reset", "segment.ms")
    assert "segment.ms=7d, retention.bytes=1GiB" in altered.err
    grown = mq("topic", "add-partitions", name, "-p", 3, "--json")
    assert len(grown.json()["partitions"]) == 3

    rows = [line.split() for line in mq("topic", "describe", name).lines]
    assert ["2", "1", "1", "1", "0", "0", "0B"] in rows
    assert ["retention.ms", "3d"] in rows
    assert admin.describe_topic(name).config["retention.bytes"] == 1 << 30


@pytest.fixture
def prices(cluster, new_topic):
    """Two partitions, with ten records of each of three keys, and a marker after them."""
    name = new_topic(2, {"retention.ms": -1})
    with Producer(cluster.servers, transactional_id=name) as producer, producer.transaction():
        for number in range(30):
            producer.send(name, b"x", key=str(number % 3))
    return name


def test_a_change_that_removes_records_says_how_many_and_needs_a_yes(mq, prices, records_of):
    alter = "topic", "alter", prices, "-c", "retention.ms=0"
    assert "loses 30 stored records for good" in mq(*alter).refusal(2)
    assert "would lose 30 stored records" in mq(*alter, "--dry-run").err
    assert mq("topic", "alter", prices, "--reset", "retention.ms").code == 0
    assert len(records_of(prices)) == 30
    foreseen = mq("topic", "alter", prices, "-c", "cleanup.policy=compact", "--dry-run", "--json")
    assert (foreseen.json()["removed_records"], foreseen.json()["exact"]) == (27, True)
    assert "loses 30 stored records" in mq(*alter, "--yes").err
    eventually(lambda: not records_of(prices))


def test_a_preview_counts_what_another_policy_or_a_shorter_lag_would_remove(
    admin, prices, monkeypatch
):
    def foresee(config):
        preview = admin.preview_alter_topic(prices, config)
        return preview.removed_records, preview.exact

    held = {"cleanup.policy": "compact", "min.compaction.lag.ms": "1h", "retention.ms": 0}
    admin.alter_topic(prices, held)
    eventually(lambda: foresee({"cleanup.policy": None}) == (30, True))
    assert foresee({"min.compaction.lag.ms": None}) == (27, True)
    assert foresee({"min.compaction.lag.ms": "1min"}) == (27, False)
    assert foresee({"retention.bytes": 0}) == (0, True)
    monkeypatch.setattr(alter_preview, "MAX_READ_RECORDS", 5)
    removed, exact = foresee({"min.compaction.lag.ms": None})
    assert (27 <= removed <= 32, exact) == (True, False)


def test_creating_a_topic_twice_fails(mq, new_topic):
    assert "exists already" in mq("topic", "create", new_topic()).refusal(1)


def test_deleting_needs_a_yes(mq, admin, new_topic):
    name = new_topic()
    assert "--yes" in mq("topic", "delete", name, stdin=b"y\n").refusal(2)
    code, shown = mq.on_terminal("topic", "delete", name, typed=b"n\n")
    assert code == 1
    assert b"[y/N]" in shown
    assert name in admin.list_topics()

    assert mq("topic", "delete", name, "--yes").code == 0
    assert name not in admin.list_topics()


def test_internal_topics_are_listed_only_on_request(mq, admin, new_topic):
    name = new_topic()
    assert mq("consume", name, "-g", name, "-e").code == 0
    assert b"__offsets" not in mq("topic", "list").out
    assert b"__offsets" in mq("topic", "list", "--internal").out
    assert "__offsets" in set(admin.list_topics(internal=True)) - set(admin.list_topics())


def test_a_topic_that_may_exist_is_left_alone_and_each_difference_is_named(mq, admin, new_topic):
    name = new_topic(2, {"retention.ms": "3d", "segment.ms": "1h"})
    same = ["-c", "segment.ms=60min", "-c", "min.insync.replicas=1"]
    assert "differs" not in mq("topic", "create", name, "--exist-ok", *same).err
    other = mq("topic", "create", name, "--exist-ok", "-p", 6, "-c", "retention.ms=1w", *same)
    assert other.code == 0
    assert "it has partitions=2, not 6; retention.ms=3d, not 7d." in other.err
    assert "is ready" not in other.err
    assert len(admin.describe_topic(name).partitions) == 2
