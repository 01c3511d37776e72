import json
import random
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.contract import HEAD_KEY, PULSE_KEY
from mq.coordinator.store.etcd import EtcdStore
from mq.coordinator.store.location import parse_location
from mq.process.supervision import StoreCredentials
from mq.protocol.errors import InvalidConfig
from mq.testing.ports import reserved_port
from tests.coordinator.store.opening import open_at
from tests.etcd import Etcd, require_etcd
from tests.waiting import eventually


@contextmanager
def serving(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def forgetful_member(etcd):
    """The port of a member that applies each request and then hangs up without an answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            etcd.call(0, self.path.removeprefix("/v3/"), **request)

    with serving(Handler) as port:
        yield port


def test_a_swap_that_may_have_applied_is_not_tried_elsewhere(etcd, forgetful_member):
    location = f"etcd://127.0.0.1:{forgetful_member},127.0.0.1:{etcd.ports[0]}/unknown"
    with closing(open_at(location)) as store:
        with pytest.raises(StoreUnavailable):
            store.swap({"key": None}, {"key": b"1"})
        assert store.swap({"key": b"1"}, {"key": b"2"}), "the next call uses the next endpoint"
    with closing(open_at(location)) as store:
        assert store.read("") == {"key": b"2"}, "a read is repeated at once"


def test_large_calls_get_more_time_than_small_ones(monkeypatch):
    class SlowMember(BaseHTTPRequestHandler):
        def do_POST(self):
            if len(self.rfile.read(int(self.headers["Content-Length"]))) < 1000:
                self.rfile.read()  # Until the store gives up and hangs up.
                return
            time.sleep(0.1)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"header": {"revision": "1"}, "succeeded": true}')

    monkeypatch.setattr("mq.coordinator.store.gateway.TIMEOUT_SECONDS", 0.01)
    with serving(SlowMember) as port, closing(open_at(f"etcd://127.0.0.1:{port}")) as store:
        assert store.swap({}, {"key": bytes(1_000_000)})
        with pytest.raises(StoreUnavailable, match="timed out"):
            store.swap({}, {"key": b"1"})


def test_a_swap_passes_over_an_endpoint_that_refuses_connections(etcd):
    with reserved_port() as closed:
        with closing(open_at(f"etcd://127.0.0.1:{closed},127.0.0.1:{etcd.ports[0]}/over")) as store:
            assert store.swap({"key": None}, {"key": b"1"})
        with (
            closing(open_at(f"etcd://127.0.0.1:{closed}")) as store,
            pytest.raises(StoreUnavailable, match=rf"127.0.0.1:{closed}: .*refused"),
        ):
            store.read("")


def test_clusters_with_different_names_share_no_key(etcd):
    with closing(open_at(f"{etcd.url}/a")) as one, closing(open_at(f"{etcd.url}/ab")) as other:
        assert one.swap({}, {"key": b"1"})
        assert other.swap({"key": None}, {"key": b"2"})
        assert (one.read(""), other.read("")) == ({"key": b"1"}, {"key": b"2"})


def test_a_proxy_in_the_environment_is_ignored(etcd, monkeypatch):
    with reserved_port() as closed, closing(open_at(f"{etcd.url}/proxy")) as store:
        for variable in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{closed}")
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        assert store.swap({}, {"key": b"1"})


@pytest.mark.usefixtures("patient")
def test_history_is_dropped_only_while_nobody_else_has_written(tmp_path):
    def read_at(revision):
        return etcd.call(0, "kv/range", key="YQ==", revision=revision)

    def write_40_times():
        for count in range(40):
            assert store.swap({}, {HEAD_KEY: b"%d" % count})
        return int(read_at(0)["header"]["revision"])

    with Etcd(tmp_path) as etcd:
        location = parse_location(etcd.url)
        with closing(EtcdStore(location, StoreCredentials(), kept_revisions=10)) as store:
            latest = write_40_times()
            assert "compacted" in read_at(latest - 21)["message"]
            assert "header" in read_at(latest - 10)
            etcd.call(0, "kv/put", key="YQ==", value="Yg==")
            etcd.call(0, "kv/deleterange", key="YQ==")
            write_40_times()
            assert read_at(latest + 1)["kvs"][0]["value"] == "Yg=="


def test_a_pulse_shows_each_time_compares_the_head_and_makes_no_revision(etcd, monkeypatch):
    monkeypatch.setattr("mq.coordinator.store.etcd.random", random.Random(1))
    with closing(open_at(f"{etcd.url}/pulse")) as store:
        assert store.swap({}, {HEAD_KEY: b"head"})
        before, seen = etcd.revision(), set()
        for _ in range(10):
            assert store.swap({HEAD_KEY: b"head"}, {PULSE_KEY: b"alive"})
            seen.add(store.read(HEAD_KEY)[PULSE_KEY])
        assert not store.swap({HEAD_KEY: b"another"}, {PULSE_KEY: b"alive"})
        assert (len(seen), etcd.revision()) == (10, before)
        assert store.swap({}, {PULSE_KEY: None})
        assert store.read("") == {HEAD_KEY: b"head"}


def test_the_store_outlives_its_leader_and_is_unavailable_without_a_majority(tmp_path):
    flags = ["--heartbeat-interval=50", "--election-timeout=500"]
    with Etcd(tmp_path, members=3, flags=flags) as etcd:
        leader = etcd.leader()
        ports = [etcd.ports[(leader + step) % 3] for step in range(3)]
        with closing(open_at("etcd://" + ",".join(f"127.0.0.1:{port}" for port in ports))) as store:
            eventually(lambda: store.swap({}, {"before": b"1"}), ignoring=StoreUnavailable)
            etcd.pause(leader)
            eventually(lambda: store.swap({}, {"paused": b"2"}), ignoring=StoreUnavailable)
            etcd.kill(leader)
            etcd.kill(etcd.leader())

            def refusal():
                with pytest.raises(StoreUnavailable) as raised:
                    store.read("")
                return str(raised.value)

            eventually(lambda: "no leader" in refusal())
            etcd.start(leader)
            values = eventually(lambda: store.read(""), ignoring=StoreUnavailable)
            assert values == {"before": b"1", "paused": b"2"}


def make_certificate(folder):
    """One self-signed certificate, which serves as authority, server and client."""
    folder.mkdir()
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /O=mq "
        "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign "
        "-keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "ca.pem").write_bytes((folder / "cert.pem").read_bytes())
    return folder / "ca.pem", folder / "cert.pem", folder / "key.pem"


@pytest.mark.usefixtures("patient")
def test_tls_checks_the_server_and_shows_the_client_certificate(tmp_path):
    require_etcd()
    ca, cert, key = make_certificate(tmp_path / "ours")
    other_ca, _, other_key = make_certificate(tmp_path / "theirs")
    with Etcd(tmp_path, tls=tmp_path / "ours") as etcd:
        with closing(open_at(etcd.url, ca, cert, key)) as store:
            assert store.swap({}, {"key": b"1"})
            assert store.read("") == {"key": b"1"}
        for files in [(), (ca,), (other_ca, cert, key)]:
            with closing(open_at(etcd.url, *files)) as store, pytest.raises(StoreUnavailable):
                store.read("")
        for files in [(tmp_path / "missing.pem",), (ca, cert, other_key)]:
            with pytest.raises(InvalidConfig, match="TLS files"):
                open_at(etcd.url, *files)
