import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from mq import Admin, Consumer
from mq.testing.ports import reserved_port
from tests.cli.running import Mq, read_until


def test_what_serve_suggests_works_and_the_records_outlive_a_restart(tmp_path):
    mq = Mq("", MQ_COMMAND=str(Path(sys.executable).with_name("mq")))
    with reserved_port() as port:
        serve = ["serve", "--listen", f"127.0.0.1:{port}", "--data-dir", tmp_path, "--shards", 1]
        with mq.start(*serve) as broker:
            welcome = read_until(broker.stderr, "Ctrl-C")
            *steps, _bench = re.findall(r"(?m)^  (.+)$", welcome)
            tried = subprocess.run(["sh", "-ec", "\n".join(steps)], capture_output=True)
            assert tried.stdout == b"hello\n", tried.stderr
            broker.send_signal(signal.SIGINT)
            assert broker.wait() == 0
        with mq.start(*serve) as broker:
            read_until(broker.stderr, "is ready")
            with Consumer(f"127.0.0.1:{port}", "greetings", until="end") as consumer:
                assert [record.value for record in consumer] == [b"hello"]


def test_a_taken_port_is_one_line(mq, cluster, tmp_path):
    result = mq("serve", "--listen", cluster.servers, "--data-dir", tmp_path)
    assert result.code != 0
    assert cluster.servers in result.refusal(result.code)


def reserve_two_neighbours(cleanup):
    for _ in range(100):
        port = cleanup.enter_context(reserved_port())
        holder = cleanup.enter_context(socket.socket())
        try:
            holder.bind(("127.0.0.1", port + 1))
        except (OSError, OverflowError):
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return port
    raise AssertionError("no two free ports are neighbours")


def test_dev_runs_a_cluster_and_says_how_to_bring_back_a_node(tmp_path):
    mq = Mq("")
    with ExitStack() as cleanup:
        port = reserve_two_neighbours(cleanup)
        dev = cleanup.enter_context(
            mq.start("dev", "--nodes", 2, "--port", port, "--data-dir", tmp_path)
        )
        welcome = read_until(dev.stderr, "Ctrl-C")
        admin = cleanup.enter_context(Admin(f"127.0.0.1:{port}"))
        assert [node.alive for node in admin.describe_cluster().nodes] == [True, True]

        os.kill(int(re.search(r"node 2 .* pid (\d+)", welcome)[1]), signal.SIGTERM)
        suggestion = read_until(dev.stderr, "mq serve").splitlines()[-1]
        node = cleanup.enter_context(mq.start(*shlex.split(suggestion)[1:]))
        assert f"is ready at 127.0.0.1:{port + 1}" in read_until(node.stderr, "is ready")

        dev.send_signal(signal.SIGINT)
        assert dev.wait() == 0


def test_dev_starts_without_a_node_that_was_removed(tmp_path):
    with ExitStack() as cleanup:
        port = reserve_two_neighbours(cleanup)
        mq = Mq(f"127.0.0.1:{port + 1}")
        arguments = ["dev", "--nodes", 2, "--port", port, "--data-dir", tmp_path]
        with mq.start(*arguments) as dev:
            assert sys.executable in read_until(dev.stderr, "Ctrl-C")
            assert mq("topic", "create", "kept", "-r", 1).code == 0
            assert mq("cluster", "remove", 1, "--yes").code == 0
            read_until(dev.stderr, "Node 1 was removed from the cluster, and stays down")
            dev.send_signal(signal.SIGINT)
            assert dev.wait() == 0
        with mq.start(*arguments) as dev:
            assert "Node 1 was removed" in read_until(dev.stderr, "is ready on 1 node")
            assert mq("produce", "kept", stdin=b"still here\n").code == 0


def test_a_nodes_warnings_are_logged_once(tmp_path):
    with reserved_port() as port, reserved_port() as silent:
        listen, store = f"127.0.0.1:{port}", f"etcd://127.0.0.1:{silent}"
        with Mq("").start(
            "serve", "--listen", listen, "--data-dir", tmp_path, "--store", store
        ) as node:
            assert "Warning: " not in read_until(node.stderr, "supervisor: Waiting for")
