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
from mq.protocol.stats import Usage
from mq.testing import Cluster
from mq.testing.ports import reserved_port
from tests.cli.running import Mq
from tests.monitor.samples import metadata, sample, written

LEAVE_SCREEN = b"\x1b[?1049l"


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
