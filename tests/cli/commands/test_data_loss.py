"""`mq consume` and `mq group` where records are gone, or topics are chosen by a pattern."""

import re
import shlex

from mq import Producer
from tests.expiring import expire


def test_a_loss_fails_with_a_command_that_goes_on(mq, cluster, new_topic):
    with Producer(cluster.servers) as producer:
        producer.send_many(name := new_topic(), list("abcde"))
    group = f"{name}'s group"
    assert mq("consume", name, "-g", group, "-n", 1).lines == ["a"]
    expire(cluster, name, 3)
    refusal = mq("consume", name, "-g", group, "-e", "-s", cluster.servers).refusal(1)
    assert "lost 2 records" in refusal
    _, *advice = shlex.split(re.search("`(.*)`", refusal)[1])
    assert advice[-2:] == ["-s", cluster.servers]
    assert mq(*advice).code == 0
    assert mq("consume", name, "-g", group, "-e").lines == ["d", "e"]

    assert "add --on-data-loss log" in mq("consume", name, "-o", 1, "-e").refusal(1)
    warned = mq("consume", name, "-o", 1, "-e", "--on-data-loss", "log")
    assert (warned.lines, "lost 2 records" in warned.err) == (["d", "e"], True)


def test_the_command_works_for_a_group_whose_name_starts_with_a_dash(mq, cluster, new_topic):
    with Producer(cluster.servers) as producer:
        producer.send_many(name := new_topic(), list("abcde"))
    reading = "consume", name, f"--group=-{name}", "-s", cluster.servers
    assert mq(*reading, "-n", 1).lines == ["a"]
    expire(cluster, name, 3)
    _, *advice = shlex.split(re.search("`(.*)`", mq(*reading, "-e").refusal(1))[1])
    assert advice[-4:] == ["-s", cluster.servers, "--", f"-{name}"]
    assert mq(*advice).code == 0
    assert mq(*reading, "-e").lines == ["d", "e"]


def test_a_group_reads_by_pattern_and_drops_one_topics_offsets(mq, cluster, admin, topic):
    stem = topic()
    with Producer(cluster.servers) as producer:
        for letter in "ab1":
            admin.create_topic(stem + letter)
            producer.send(stem + letter, letter)
    reading = "consume", "--pattern", f"{stem}[a-z]", "-g", stem, "-e"
    assert sorted(mq(*reading).lines) == ["a", "b"]
    assert "--yes" in mq("group", "delete", stem, "-t", f"{stem}a").err
    dropped = mq("group", "delete", stem, "-t", f"{stem}a", "--yes", "--json").json()
    assert dropped == [{"topic": f"{stem}a", "partition": 0, "committed": 1}]
    assert mq(*reading).lines == ["a"]
    assert "or else give --pattern" in mq("consume").refusal(2)
