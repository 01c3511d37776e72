"""`mq consume -g`, `mq group` and `mq dlq`."""

import json
import os
import signal

import pytest

from mq import Consumer, Producer
from tests.cli.running import read_until
from tests.waiting import eventually


@pytest.fixture
def group(topic):
    return topic()


@pytest.fixture
def filled(cluster, new_topic):
    def fill(values):
        with Producer(cluster.servers) as producer:
            producer.send_many(name := new_topic(), values)
        return name

    return fill


def test_consume_commits_exactly_what_it_printed(mq, filled, group):
    name = filled(list("abcde"))
    assert mq("consume", name, "-g", group, "-n", 2).lines == ["a", "b"]
    assert mq("consume", name, "-g", group, "-e", "-o", "end").lines == ["c", "d", "e"]


def test_consume_commits_nothing_that_it_could_not_write(mq, filled, admin, group):
    name = filled([bytes(1 << 19)] * 2)
    reader, writer = os.pipe()
    with mq.start("consume", name, "-g", group, stdout=writer) as process:
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
        assert process.wait() == 0
    described = admin.describe_group(group)
    assert (described.members, described.partitions[0].committed) == ([], 0)


def test_a_live_consumer_is_described_blocks_a_seek_and_leaves_on_sigterm(mq, filled, admin, group):
    name = filled(["a", "b"])
    with mq.start("consume", name, "-g", group) as process:
        read_until(process.stdout, "b")
        eventually(lambda: admin.describe_group(group).partitions[0].lag == 0)
        heading, row, *_ = mq("group", "describe", group).lines
        assert heading.split()[2:] == ["COMMITTED", "END", "LAG", "BEHIND", "OWNER"]
        assert row.split()[:6] == [name, "0", "2", "2", "0", "0s"]
        assert row.endswith(f":{process.pid}")
        assert str(process.pid) in mq("group", "seek", group, "--to", "start").refusal(1)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
    assert admin.describe_group(group).members == []


def test_seek_skip_list_and_delete(mq, filled, admin, group):
    admin.seek_group(group, "latest", name := filled(["a", "b", "\x1b[2Jc"]))
    tried = mq("group", "seek", group, "--to", "start", "--dry-run", "--json").json()
    assert tried == [{"topic": name, "partition": 0, "before": 3, "after": 0}]
    assert mq("group", "seek", group, "--to", "-1").lines[1].split() == [name, "0", "3", "2"]
    skipped = mq("group", "skip", group, name, "-p", 0, "--offset", 2)
    assert (skipped.json()["value"], b"\x1b" in skipped.out) == ("\x1b[2Jc", False)
    assert [group, "native", "0", name] in [line.split() for line in mq("group", "list").lines]
    assert "--yes" in mq("group", "delete", group).refusal(2)
    assert mq("group", "delete", group, "--yes").code == 0
    assert group not in admin.list_groups()


def test_a_person_is_asked_before_a_seek(mq, filled, admin, group):
    admin.seek_group(group, "latest", filled(["a", "b"]))
    code, shown = mq.on_terminal("group", "seek", group, "--to", "start", typed=b"n\n")
    assert (code, b"reads 2 offsets again" in shown) == (1, True)
    assert admin.describe_group(group).partitions[0].committed == 2


def test_options_that_a_group_cannot_honour_are_refused(mq):
    assert "-p" in mq("consume", "orders", "-g", "g", "-p", 0).refusal(2)
    assert "group seek" in mq("consume", "orders", "-g", "g", "-o", "-5").refusal(2)


def test_dlq_list_shows_dead_letters_as_text(cluster, mq, filled, group):
    def refuse(record):
        raise ValueError("no\n\x1b[31m")

    name, dead = filled([b"\x1b[2J\xff"]), filled(["not a dead letter"])
    with Consumer(cluster.servers, name, group=group, until="end") as consumer:
        consumer.run(refuse, retries=0, dead_letter=dead)
    listed = mq("dlq", "list", dead)
    assert listed.lines[1].split()[2:6] == [f"{name}/0@0", group, "1", "-"]
    assert listed.lines[1].endswith(r"\x1b[2J\xff  ValueError: no\n\x1b[31m")
    assert "1 record without" in listed.err
    (letter,) = map(json.loads, mq("dlq", "list", dead, "--json").lines)
    assert (letter["group"], letter["attempts"], letter["record"]["topic"]) == (group, 1, name)
    assert mq("dlq", "list", dead, "--group", "other").lines == []


def test_bench_reads_in_a_group_and_removes_it(cluster, mq, admin):
    options = "-g", "-p", 2, "--consumers", 2, "-d", 0.2, "--rate", 1000, "--json"
    report = mq("bench", "both", "-s", cluster.servers, *options).json()
    assert (report["settings"]["group"], report["consumed"]["messages"]) == ("after", 200)
    assert not [name for name in admin.list_groups() if name.startswith("bench-")]
