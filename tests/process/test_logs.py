import json
import os
import re
import subprocess
import sys

NASTY = "topic\nERROR forged \x1b[2J \u2028 \udc80"
PROGRAM = f"""
import logging, sys, threading, warnings
from mq.process.logs import configure_logging

class Leaky:
    def __del__(self):
        raise OSError("in a finalizer")

configure_logging("info", sys.argv[1], 7, "shard 2")
logging.debug("unseen")
logging.info("%s", {NASTY!a})
logging.info("%s", "x" * 1_000_000)
warnings.warn("a warning")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
Leaky()
raise ValueError({NASTY!a})
"""


def log_of(form, tmp_path, journal=False):
    with (tmp_path / "log").open("w+") as log:
        stream = os.fstat(log.fileno())
        variables = {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino if journal else 0}"}
        subprocess.run(
            [sys.executable, "-c", PROGRAM, form], stderr=log, env=os.environ | variables
        )
        log.seek(0)
        lines = log.read().splitlines()
    assert len(lines) == 6
    assert all(line.isprintable() and len(line) < 10_000 for line in lines)
    return lines


def test_every_event_is_one_line_of_text_with_its_node_and_role(tmp_path):
    lines = log_of("text", tmp_path)
    assert all(re.match(r"[\d-]{10}T[\d:.]{12}Z [A-Z]+ node 7 shard 2: ", line) for line in lines)
    assert lines[0].endswith(ascii(NASTY)[1:-1])
    assert "Traceback" in lines[-1]


def test_every_event_is_one_json_object_that_keeps_its_text(tmp_path):
    said, _, warning, in_thread, in_finalizer, crash = map(json.loads, log_of("json", tmp_path))
    del said["time"]
    assert said == {"level": "info", "node": 7, "role": "shard 2", "message": NASTY}
    assert warning["level"] == "warning"
    assert "ZeroDivisionError" in in_thread["traceback"]
    assert "in a finalizer" in in_finalizer["traceback"]
    assert crash["traceback"].endswith(f"ValueError: {NASTY}")


def test_the_journal_is_told_each_lines_priority(tmp_path):
    priorities = [line[:3] for line in log_of("text", tmp_path, journal=True)]
    assert priorities == ["<6>", "<6>", "<4>", "<2>", "<2>", "<2>"]


REPEATING = """
import logging, time
from mq.process.logs import configure_logging

configure_logging("info", "text", 7, "shard 2")
for now in (0.0, 31.0):
    time.monotonic = lambda: now
    for number in range(153):
        logging.warning("%s cannot follow", "abcdefg"[number % 7])
        logging.warning("%s", f"Node {number} is dead")
    logging.warning("%s", "Something else")
"""


def test_a_kind_of_warning_is_logged_a_few_times_and_then_counted():
    lines = subprocess.run(
        [sys.executable, "-c", REPEATING], capture_output=True, text=True
    ).stderr.splitlines()
    for words in ("cannot follow", "is dead"):
        kept = [line for line in lines if words in line]
        assert len(kept) == 10
        assert kept[4].endswith("(More like this are left out for up to 30 s.)")
        assert kept[5].endswith("(148 like this were left out.)")
    assert sum("Something else" in line for line in lines) == 2
