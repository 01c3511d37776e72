"""The TLS stream and its acceptor, on a listener in this process."""

import logging
import os
import shutil
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from mq import InvalidConfig
from mq.auth.authorizer import Authorizer
from mq.auth.principals import Certificate, key_of
from mq.kafka.call import FileRange
from mq.kafka.connections.tls import TlsAcceptor
from mq.node.config_sources import load_config
from mq.process.supervision import TlsFiles
from mq.protocol.metadata import MetadataDelta
from mq.protocol.principals import Principal
from mq.protocol.view import View
from mq.transport.keys import Key, write_key
from tests.kafka.certificates import Authority, Identity
from tests.kafka.raw import RawClient, frame
from tests.kafka.rig import ALONE, ECHO, Rig


@pytest.fixture(scope="module")
def ann(authority):
    return authority.issue("/CN=ann")


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("foreign")).issue("/CN=ann")


@pytest.fixture
def files(node_identity, tmp_path):
    return Identity(*(tmp_path / shutil.copy(file, tmp_path) for file in node_identity))


class TlsRig(Rig):
    def __init__(self, files, secured=True, **limits):
        self.view = View()
        named = TlsFiles(str(files.cert), str(files.key), files.ca and str(files.ca))
        authorizer = Authorizer(self.view, secured=secured)
        super().__init__(
            lambda loop, limits: TlsAcceptor(loop, named, authorizer, limits).open, **limits
        )
        self._thread = self.enter_context(ThreadPoolExecutor(1))

    def run(self, blocking, *arguments):
        """Call a client's blocking method while the listener turns."""
        result = self._thread.submit(blocking, *arguments)
        self.until(result.done)
        return result.result()

    def client(self, context):
        return self.enter_context(self.run(RawClient, "{}:{}".format(*self.address), context))

    def echo(self, client, body=b"hello"):
        self.run(client.send_body, ECHO, 0, body)
        return self.run(client.receive_frame)

    def admits(self, context):
        with suppress(OSError):
            return self.echo(self.client(context)) == b"hello"
        return False

    def call_of(self, client):
        client.send_body(ALONE, 0, b"")
        self.until(lambda: self.calls)
        return self.calls.pop()


def anonymous(identity):
    return ssl.create_default_context(cafile=identity.ca)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_requests_of_any_size_are_served_however_they_are_cut(files, ann, version):
    context = ann.context()
    context.maximum_version = version
    with TlsRig(files) as rig:
        client = rig.client(context)
        assert rig.echo(client, large := os.urandom(9 << 20)) == large
        # One record holds more requests than a turn serves, and the socket is not readable again.
        client.send_bytes(b"".join(frame(ECHO, 0, bytes([n])) for n in range(100)))
        assert [rig.run(client.receive_frame)[0] for _ in range(100)] == list(range(100))
        for byte in frame(ECHO, 0, b"slow"):
            client.send_bytes(bytes([byte]))
            rig.settle()
        assert rig.run(client.receive_frame) == b"slow"


def test_files_and_buffers_reach_a_reader_that_lets_its_socket_fill(files, ann, tmp_path):
    (path := tmp_path / "log").write_bytes(content := os.urandom(9 << 20))
    with TlsRig(files) as rig, path.open("rb") as log:
        client, sent = rig.client(ann.context()), []
        middle = FileRange(log.fileno(), 7, len(content) - 10)
        rig.call_of(client).reply(b"[", middle, b"|", content, b"]", done=lambda: sent.append(1))
        rig.settle()
        assert not sent
        assert rig.run(client.receive_frame) == b"[" + content[7:-3] + b"|" + content + b"]"


def test_what_a_client_sent_before_it_left_is_served(files, ann):
    with TlsRig(files) as rig:
        client = rig.client(ann.context())
        rig.echo(client)
        client.send_body(ALONE, 0, b"last words")
        client.close()
        rig.until(lambda: rig.calls)
        assert rig.calls[0].body == b"last words"


def test_a_connection_is_named_after_its_certificate(files, ann):
    with TlsRig(files) as rig:
        call = rig.call_of(rig.client(ann.context()))
        name, valid_from_ms = Certificate.from_key(key_of(call.connection.client))
        assert name == "ann"
        assert 0 <= time.time() - valid_from_ms / 1000 < 3600


@pytest.mark.parametrize(
    ("subject", "cause"),
    [
        ("/O=ann", "has 0 common names"),
        ("/CN=ann/CN=ops", "has 2 common names"),
        ("/CN=@cluster", "'@cluster' is no principal's"),
        ("/CN=Ann", "'Ann' is no principal's"),
        ("/CN=\x1b[2J\nann\u202e", r"'\x1b[2J\nann\u202e' is no principal's"),
    ],
)
def test_a_certificate_without_one_valid_name_is_refused(files, authority, caplog, subject, cause):
    with TlsRig(files) as rig:
        assert not rig.admits(authority.issue(subject).context())
    (line,) = caplog.messages
    assert cause in line


def test_each_way_to_fail_the_handshake_is_logged_with_its_cause(files, ann, foreign, caplog):
    with TlsRig(files) as rig:
        for context, cause in (
            (None, "security.protocol=SSL"),
            (anonymous(ann), "shows no certificate"),
            (foreign._replace(ca=ann.ca).context(), "fails the check against kafka_ca_file"),
            (ann._replace(ca=foreign.ca).context(), "does not trust this node's certificate"),
        ):
            assert not rig.admits(context)
            rig.until(lambda: not rig.listener.connections)
            assert cause in caplog.messages[-1]
        assert rig.admits(ann.context())


def test_handshakes_that_stall_are_bounded_in_number_and_in_time(files, ann, caplog):
    with TlsRig(files, handshakes=3, handshake_seconds=3600) as rig:
        settled = rig.client(ann.context())
        rig.echo(settled)
        peers = [rig.connect() for _ in range(30)]
        rig.until(lambda: [peer.is_closed() for peer in peers] == [True] * 27 + [False] * 3)
        assert rig.admits(ann.context())
        assert rig.echo(settled) == b"hello"
    assert len(caplog.messages) < 10
    with TlsRig(files, handshake_seconds=0, stall_seconds=3600) as rig:
        (peer := rig.connect()).send(b"\x16\x03\x01")
        rig.until(peer.is_closed)


def test_a_revoked_certificate_loses_its_connection_and_gets_no_other(files, ann, authority):
    with TlsRig(files) as rig:
        client, bob = rig.client(ann.context()), rig.client(authority.issue("/CN=bob").context())
        rig.call_of(client)
        revoked = Principal("ann", 1, certificates_revoked_before=int(time.time() * 1000) + 1)
        rig.view.apply(MetadataDelta("c", None, 1, 1, 1, principals=(revoked,)))
        assert rig.run(client.is_closed)
        assert not rig.admits(ann.context())
        assert rig.echo(bob) == b"hello"


def test_a_certificate_that_expires_loses_its_connection(files, ann, monkeypatch, caplog):
    with TlsRig(files) as rig:
        client = rig.client(ann.context())
        assert rig.echo(client) == b"hello"
        in_two_days = time.time() + 2 * 86_400
        monkeypatch.setattr(time, "time", lambda: in_two_days)
        rig.until(lambda: "its certificate has expired" in caplog.text)
        assert rig.run(client.is_closed)


def test_new_files_are_used_once_they_are_whole(files, ann, foreign, caplog):
    caplog.set_level(logging.INFO)
    with TlsRig(files) as rig:
        client = rig.client(ann.context())
        shutil.copy(foreign.cert, files.cert)
        rig.until(lambda: "keeps its old TLS files" in caplog.text)
        assert rig.admits(ann.context())

        shutil.copy(foreign.key, files.key)
        rig.until(lambda: "has loaded" in caplog.text)
        assert rig.admits(ann._replace(ca=foreign.ca).context())
        assert rig.echo(client) == b"hello"

        shutil.copy(foreign.ca, files.ca)
        assert rig.run(client.is_closed)
        assert rig.admits(foreign.context())
        assert not rig.admits(ann._replace(ca=foreign.ca).context())


def test_a_listener_that_restarts_on_spoiled_files_admits_nobody_and_lives(files, ann):
    files.key.unlink()
    with TlsRig(files) as rig:
        assert not rig.admits(ann.context())
        assert not rig.admits(None)


def test_an_open_cluster_asks_for_a_certificate_only_if_it_has_an_authority(files, authority):
    with TlsRig(files._replace(ca=None), secured=False) as rig:
        assert rig.admits(anonymous(files))
    with TlsRig(files, secured=False) as rig:
        assert not rig.admits(anonymous(files))
        assert rig.admits(authority.issue("/O=No name").context())


def test_a_node_does_not_start_with_a_listener_that_would_let_anybody_in(files, tmp_path):
    write_key(key_file := tmp_path / "cluster.key", Key.generate())
    whole = {"key_file": key_file, "kafka_listen": "127.0.0.1:9092", **files.settings()}
    assert load_config(None, whole).kafka_ca_file == files.ca
    for change, fix in (
        (dict.fromkeys(files.settings()), "must prove their names by TLS"),
        ({"kafka_ca_file": None}, "must prove their names by TLS"),
        ({"kafka_key_file": None}, "holds no private key"),
        ({"kafka_listen": None}, "is set without kafka_listen"),
        ({"key_file": None, "kafka_cert_file": None}, "is set without kafka_cert_file"),
        ({"key_file": None, "kafka_listen": "192.0.2.1:9092"}, "pass --insecure"),
    ):
        with pytest.raises(InvalidConfig, match=fix):
            load_config(None, whole | change)
