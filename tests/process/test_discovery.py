import subprocess

from mq.process.discovery import processes_under


def test_a_node_that_died_before_it_was_looked_at_has_no_processes():
    with subprocess.Popen(["true"]) as ended:
        pass
    assert processes_under(ended.pid) == {}
