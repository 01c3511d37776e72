from tests.cli.running import Mq
from tests.machine.trees import Tree

mq = Mq("")
WEEK = ["plan", "--rate", "1M", "--size", "1KB", "--retention", "7d", "--disk", "20TB"]


def test_plan_gives_the_sizes_the_limit_and_its_assumptions():
    text = "\n".join(mq(*WEEK).lines)
    for words in ("605 TB", "1.81 PB", "91 nodes before headroom, bound by disk space"):
        assert words in text
    assert "--nic" in text.split("Assumptions:")[1]
    planned = mq(*WEEK, "--nic", "100Mbit", "--headroom", "0", "--json").json()
    assert (planned["bare_nodes"], planned["bound_by"]) == (240, "network in")


def test_plan_names_the_option_that_is_ambiguous():
    assert "'--nic': '25G' could be bits or bytes" in mq(*WEEK, "--nic", "25G").refusal(2)


def test_tune_prints_a_plan_for_a_copied_machine_with_its_names_as_text(tmp_path):
    Tree(tmp_path, cores=4, threads=2, governor="slow\x1b[2J")
    lines = mq("tune", "--root", tmp_path).lines
    assert ["0", "1", "3,7", "shard", "2", "3", "7"] in map(str.split, lines)
    assert ["change", "governor", "slow\\x1b[2J", "on", "CPUs", "0-7."] in map(str.split, lines)
    assert "put performance " in mq("tune", "--root", tmp_path, "--script").out.decode()


def test_tune_names_the_kafka_listener_in_its_plan(tmp_path):
    Tree(tmp_path, cores=4, threads=2)
    lines = mq("tune", "--root", tmp_path, "--kafka-listen", "127.0.0.1").lines
    assert lines[1].startswith("Plan: 2 shards, the Kafka listener, and a router")
