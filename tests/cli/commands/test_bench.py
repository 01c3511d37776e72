import signal

import psutil

from tests.cli.running import read_until


def test_the_report_has_rates_latencies_costs_and_settings(mq, cluster):
    flags = ["--rate", "2k", "-d", 0.2, "--size", "1KiB", "-s", cluster.servers]
    text = "\n".join(mq("bench", "both", *flags).lines)
    for part in (
        "at 2,000 msg/s",
        "1,024 B",
        "400 messages",
        "End to end",
        "broker in all",
        "steal",
    ):
        assert part in text
    assert "passed: 401 stored" in text


def test_a_rate_that_was_not_held_is_said_plainly(mq, cluster):
    text = "\n".join(mq("bench", "single", "--rate", "1M", "-d", 0.1, "-s", cluster.servers).lines)
    assert "NOT HELD" in text
    assert "of 100,000 messages were never sent" in text


def test_ctrl_c_leaves_no_process_and_no_data(mq, tmp_path):
    with mq.start("bench", "both", "--rate", 100, "-d", 600, "--dir", tmp_path) as bench:
        read_until(bench.stderr, "running")
        family = psutil.Process(bench.pid).children(recursive=True)
        assert any(tmp_path.iterdir())
        bench.send_signal(signal.SIGINT)
        assert bench.wait() == 130
        assert b"Traceback" not in bench.stderr.read()
    assert not psutil.wait_procs(family, timeout=30)[1]
    assert not any(tmp_path.iterdir())
