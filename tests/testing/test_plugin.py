import subprocess
import sys

USERS_TESTS = """
import os, sys, mq

def test_the_plugin_alone_loads_next_to_nothing():
    assert not {"zmq", "msgspec", "psutil", "mq.testing.cluster"} & set(sys.modules)

def test_clients_find_the_cluster(mq_cluster):
    global pids
    pids = mq_cluster.pids(1)
    with mq.Admin() as admin:
        assert admin.list_topics() == []
        assert admin.describe_cluster().nodes[0].address == mq_cluster.servers

def test_nothing_is_left_of_it():
    assert "MQ_SERVERS" not in os.environ
    assert pids and not os.path.exists(f"/proc/{pids[0]}")
"""


def test_a_project_that_installs_mq_has_the_fixture(tmp_path, monkeypatch):
    monkeypatch.delenv("MQ_SERVERS", raising=False)
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert "3 passed" in ended.stdout, ended.stdout + ended.stderr
