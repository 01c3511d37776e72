"""A node under a service manager, which these tests play on a real datagram socket."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from configparser import ConfigParser
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from mq import Admin
from mq.node.offline import kept_stopped
from mq.node.systemd import Systemd
from mq.testing.node import processes_under
from mq.testing.ports import reserved_port
from tests.cli.running import Mq
from tests.kafka.certificates import Authority

DEPLOY = Path(__file__).parents[2] / "deploy"


class Init:
    def __init__(self, listener, address):
        listener.bind(address.replace("@", "\0"))
        listener.settimeout(60)
        self.address = address
        self.heard = []
        self._listener = listener

    def wait_for(self, start):
        while True:
            lines = self._listener.recv(4096).decode().split("\n")
            self.heard += lines
            if any(line.startswith(start) for line in lines):
                return

    def drain(self):
        self._listener.setblocking(False)
        with suppress(BlockingIOError):
            self.wait_for("nothing starts so")
        heard, self.heard = self.heard, []
        return heard


@pytest.fixture
def init():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        yield Init(listener, f"@mq-test-{os.urandom(8).hex()}")


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


def serve(init, folder, port, *flags):
    mq = Mq("", NOTIFY_SOCKET=init.address, WATCHDOG_USEC="300000", MQ_LOG_FORMAT="json")
    listen = f"127.0.0.1:{port}"
    return mq.start("serve", "--data-dir", folder, "--listen", listen, "--shards", 1, *flags)


def test_a_node_is_ready_once_it_serves_keeps_beating_and_says_that_it_stops(init, tmp_path, port):
    with serve(init, tmp_path, port) as node:
        init.wait_for("READY=1")
        assert "STATUS=Serving as node 1." in init.heard
        with Admin(f"127.0.0.1:{port}") as admin:
            assert [each.alive for each in admin.describe_cluster().nodes] == [True]
        shard = processes_under(node.pid)["shard-0"]
        assert b"NOTIFY_SOCKET" not in Path(f"/proc/{shard}/environ").read_bytes()
        os.kill(shard, signal.SIGKILL)
        init.wait_for("STATUS=Waiting")
        init.wait_for("STATUS=Serving")
        init.wait_for("WATCHDOG=1")
        node.terminate()
        init.wait_for("STOPPING=1")
        events = list(map(json.loads, node.stderr))
        assert node.wait() == 0
    assert init.heard.count("READY=1") == 1
    assert {(event["node"], event["role"]) for event in events} >= {
        (1, "supervisor"),
        (1, "coordinator"),
    }


def test_a_node_without_its_store_is_not_ready_and_does_not_put_off_the_timeout(
    init, tmp_path, port
):
    with (
        reserved_port() as silent,
        serve(init, tmp_path, port, "--store", f"etcd://127.0.0.1:{silent}"),
    ):
        init.wait_for("STATUS=Waiting for the store")
        for _ in range(5):
            init.wait_for("WATCHDOG=1")
    assert {line.split("=")[0] for line in init.heard} == {"STATUS", "WATCHDOG"}


def test_a_mistake_ends_with_the_code_that_the_unit_does_not_restart(init, tmp_path, port):
    (tmp_path / "holiday.jpg").touch()
    with serve(init, tmp_path, port) as node:
        (event,) = map(json.loads, node.stderr)
        assert str(node.wait()) == unit()["Service"]["RestartPreventExitStatus"]
    assert "not an mq data folder" in event["message"]
    assert init.drain()[0] == f"STATUS={event['message']}"


@pytest.mark.parametrize("obstacle", ["the port is in use", "in use by another broker"])
def test_what_may_pass_ends_with_a_code_that_the_unit_restarts(init, tmp_path, port, obstacle):
    with ExitStack() as held:
        if "port" in obstacle:
            held.enter_context(socket.create_server(("127.0.0.1", port)))
        else:
            held.enter_context(kept_stopped(tmp_path))
        node = held.enter_context(serve(init, tmp_path, port))
        assert obstacle in json.loads(list(node.stderr)[-1])["message"]
        assert node.wait() == 1
    assert unit()["Service"]["Restart"] == "on-failure"
    assert unit()["Unit"]["StartLimitIntervalSec"] == "0"


def test_recovery_puts_off_the_timeout_and_a_status_cannot_forge_a_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        init = Init(listener, "notify")
        Systemd(init.address).report("Opening\nREADY=1", recovering=True)
        assert init.drain() == ["STATUS=Opening READY=1", "EXTEND_TIMEOUT_USEC=60000000"]


def test_a_watchdog_meant_for_another_process_is_not_fed(init, monkeypatch):
    for name, value in [
        ("NOTIFY_SOCKET", init.address),
        ("WATCHDOG_USEC", "9"),
        ("WATCHDOG_PID", "0"),
    ]:
        monkeypatch.setenv(name, value)
    Systemd.from_environment().report("Serving")
    assert init.drain() == ["STATUS=Serving"]


def test_readiness_that_meets_a_full_queue_is_sent_again(init):
    systemd = Systemd(init.address)
    for number in range(2000):
        systemd.report(str(number))
    systemd.ready()
    heard = init.drain()
    systemd.report("Serving")
    assert (heard + init.drain()).count("READY=1") == 1


def unit():
    parsed = ConfigParser(interpolation=None)
    parsed.read(DEPLOY / "mq.service")
    return parsed


def test_the_units_command_accepts_the_sample_settings(tmp_path):
    mq = Mq("")
    shutil.copy(DEPLOY / "mq.toml", tmp_path)
    assert mq("key", "new-cluster", tmp_path / "cluster.key").code == 0
    made = Authority(tmp_path / "authority").issue("/O=mq")
    for file, name in zip(made, ("etcd-ca.pem", "etcd-client.pem", "etcd-client.key"), strict=True):
        shutil.copy(file, tmp_path / name)
    _, *arguments = shlex.split(unit()["Service"]["ExecStart"].replace("/etc/mq", str(tmp_path)))
    checked = mq(*arguments, "--check", "--json")
    assert checked.code == 0, checked.err
    values = {row["setting"]: row["value"] for row in checked.json()}
    assert values["data_dir"] == f"/var/lib/{unit()['Service']['StateDirectory']}"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "mq.service").read_text()
    (tmp_path / "mq.service").write_text(text.replace("/opt/mq/bin/mq", sys.executable))
    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "mq.service"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "mq.service" not in done.stderr
