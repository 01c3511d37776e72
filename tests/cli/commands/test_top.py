import os
import pty
import signal
import termios
import threading
from contextlib import contextmanager

import pytest
from rich.text import Text

from mq import Producer
from mq.cli.commands.top.frame import report, screen
from mq.monitor.lag import GroupLag
from mq.monitor.overview import overview
from mq.protocol.control import Metadata, NodeInfo
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, Latencies, TopicStats, Traffic, Usage
from mq.testing import Cluster
from mq.testing.ports import reserved_port
from tests.cli.running import Mq
from tests.monitor.samples import sample

LEAVE_SCREEN = b"\x1b[?1049l"


def metadata(count, dead=()):
    ids = range(1, count + 1)
    nodes = tuple(NodeInfo(n, 1, f"mq{n}.example.net:7650", n not in dead, 1, None) for n in ids)
    return Metadata("c", 1, 1, 1, 1, nodes, ())


def written(name, *messages):
    return {name: TopicStats(0, {n: Traffic(m, 1000 * m) for n, m in enumerate(messages)})}


def test_rates_come_from_the_nodes_own_clocks_and_the_hottest_partition_is_first():
    counts = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1)
    counts[0], counts[3], counts[-1] = 900, 95, 5
    old = sample(at=10, topics=written("t", 100, 100, 7))
    new = sample(at=12, topics=written("t", 120, 300, 7), produce_latencies=Latencies(counts))
    seen = overview(metadata(1), {1: old}, {1: new}, [])
    assert [(p.partition, p.per_second.messages_in) for p in seen.partitions] == [(1, 100), (0, 10)]
    assert (seen.per_second.messages_in, seen.per_second.bytes_in) == (110, 110_000)
    assert (seen.shards[0].cpu_cores, seen.shards[0].produce_p99_seconds) == (0.5, 0.001)


def test_a_node_that_restarted_or_does_not_answer_shows_no_rates():
    before = {n: sample(n, shards=2, topics=written("t", 5)) for n in range(1, 5)}
    after = {1: sample(1, shards=2, at=1, epoch=2), 2: sample(2, shards=2, at=1)}
    del after[2].shards[0]
    seen = overview(metadata(4, dead=[4]), before, after, [])
    assert [node.state for node in seen.nodes] == ["up", "stalled", "silent", "down"]
    assert [node.load for node in seen.nodes] == [None] * 4
    assert [(shard.node, shard.shard) for shard in seen.shards] == [(2, 1)]


def test_a_kafka_listener_gets_a_column_and_counts_in_the_memory():
    before = {1: sample(1, kafka=Usage(0, 1, 0)), 2: sample(2)}
    after = {1: sample(1, at=2, kafka=Usage(2, 2.5, 40 << 20)), 2: sample(2, at=2)}
    lines = screen(overview(metadata(3, dead=[3]), before, after, []), Text(), 80, 24)
    assert [line.plain.split()[-4:-2] for line in lines[3:7]] == [
        ["KAFKA", "MEM"],
        ["-", "-"],
        ["75%", "100MiB"],
        ["-", "60.0MiB"],
    ]


@pytest.fixture(scope="module")
def crowded():
    topics = written("x" * 249, *[999_999] * 5)
    before = {n: sample(n, shards=4) for n in range(1, 30)}
    after = {n: sample(n, shards=4, at=1, topics=topics) for n in range(1, 30)}
    groups = [GroupLag("[red]\x1b[2J\t" + "界" * 200, "x" * 249, 0, 10**12, 1e6, 1)] * 50
    return overview(metadata(30, dead=[30]), before, after, groups)


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (40, 12), (5, 3), (1, 1)], ids=str)
def test_a_frame_fits_any_window(crowded, size):
    lines = screen(crowded, Text("q quits"), *size)
    assert len(lines) == size[1]
    assert max(line.cell_len for line in lines) <= size[0]


def test_a_small_window_cuts_names_but_not_figures_and_keeps_the_dead_node(crowded):
    lines = [line.plain for line in screen(crowded, Text(), 80, 24)]
    assert lines[4].split()[:3] == ["30", "mq30.example.net:7650", "down"]
    for ending in ("FREE", "RING", "BYTES", "BEHIND", "11.6d"):
        assert any(line.endswith(ending) for line in lines), "\n".join(lines)


def test_a_narrow_window_drops_whole_columns(crowded):
    lines = [line.plain.split() for line in screen(crowded, Text(), 50, 24)]
    assert (lines[3][-1], lines[5][-1]) == ("LOGS", "0B")


def test_names_are_shown_as_text_and_a_report_cuts_nothing(crowded):
    assert report(crowded)[-1].startswith("[red]\\x1b[2J\\t" + "界" * 200 + "  " + "x" * 249)


def test_a_pipe_gets_the_rates_of_one_interval(cluster, mq, admin, new_topic):
    name, done = new_topic(), threading.Event()
    admin.seek_group(name, "earliest", name)

    def trickle():
        with Producer(cluster.servers) as producer:
            while not done.wait(0.01):
                producer.send(name, b"x").result()

    writer = threading.Thread(target=trickle)
    writer.start()
    try:
        seen, lines = mq("top", "--json").json(), mq("top", "-i", "200ms").lines
    finally:
        done.set()
        writer.join()
    assert [node["state"] for node in seen["nodes"]] == ["up"]
    assert [p["per_second"]["bytes_in"] > 0 for p in seen["partitions"] if p["topic"] == name] == [
        1
    ]
    assert [g["messages"] > 0 for g in seen["groups"] if g["group"] == name] == [True]
    assert lines[0].startswith("1 of 1 node up")


def test_mistakes_get_one_line(mq):
    assert "between 200ms and 1h" in mq("top", "-i", "0").refusal(2)
    with reserved_port() as port:
        refusal = mq("top", "-s", f"127.0.0.1:{port}", "--timeout", "100ms").refusal(3)
    assert "No broker answers" in refusal


@contextmanager
def live(servers):
    """The process, its terminal, and a way to wait for output. It must restore the terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    before = termios.tcgetattr(theirs)

    def wait_for(marker):
        shown = b""
        while marker not in shown:
            shown += os.read(ours, 65536)
        return shown

    command = Mq(servers, TERM="xterm", COLUMNS="", LINES="")
    with command.start("top", "-i", "200ms", stdin=theirs, stdout=theirs) as process:
        yield process, ours, wait_for
        wait_for(LEAVE_SCREEN)
        assert (process.wait(), process.stderr.read()) == (0, b"")
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_leaves_the_terminal_as_it_was(cluster, number):
    with live(cluster.servers) as (process, _, wait_for):
        wait_for(b"q quits")
        process.send_signal(number)


def test_the_live_view_outlasts_the_cluster_and_ends_at_q():
    with Cluster() as cluster, live(cluster.servers) as (_, terminal, wait_for):
        wait_for(b"1 of 1 node up")
        cluster.kill(1)
        wait_for(b"Out of date. No broker answers")
        cluster.start(1)
        wait_for(b"q quits")
        os.write(terminal, b"q")
