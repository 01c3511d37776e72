"""The coordinator's real process, with the test as its supervisor, its router and its node."""

import os
import socket
import subprocess
import sys

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from mq.coordinator.store import metadata_log
from mq.process.supervision import (
    ActiveCoordinator,
    CoordinatorSpec,
    Fatal,
    FromChild,
    Stop,
    StoreCredentials,
)
from mq.protocol import membership, wire
from mq.protocol.control import DescribeCoordinator
from mq.protocol.errors import InvalidRequest, MessageTooLarge
from mq.protocol.membership import Admitted, NodeIdentity, Register
from tests.coordinator.store.opening import open_at

REGISTER = Register(NodeIdentity(1, "f", 1), None, 0, None, "a:1", "a:2", ("a:3",), None)
DESCRIBE = msgspec.json.encode(DescribeCoordinator())


class Child:
    def __init__(self, folder, store=None):
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(30)
        self.lines = self.pipe.makefile("rb")
        with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
            self.spec = CoordinatorSpec(
                node_id=1,
                supervisor_pid=os.getpid(),
                pipe_fd=theirs.fileno(),
                listener_fd=listener.fileno(),
                log_level="info",
                store=store or f"sqlite:{folder}/store.db",
                store_credentials=StoreCredentials(),
                address=f"127.0.0.1:{listener.getsockname()[1]}",
                folder_id="f",
                cluster_id=None,
                highest_revision=0,
            )
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mq.coordinator", msgspec.json.encode(self.spec)],
                cwd=folder,
                pass_fds=(theirs.fileno(), listener.fileno()),
            )
        self.context = zmq.Context()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.context.destroy(linger=0)
        self.lines.close()
        self.pipe.close()

    def expect(self, kind):
        messages = (msgspec.json.decode(line, type=FromChild) for line in self.lines)
        return next(message for message in messages if isinstance(message, kind))

    def connect(self, endpoint):
        dealer = self.context.socket(zmq.DEALER)
        dealer.rcvtimeo = 30_000
        dealer.connect(endpoint)
        return dealer


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coordinator")
    with Child(folder) as child, pytest.MonkeyPatch.context() as patch:
        child.expect(ActiveCoordinator)
        patch.chdir(folder)
        child.router = child.connect("ipc://coordinator.sock")
        assert ask(child, *control(DESCRIBE))[0].kind is wire.Kind.CONTROL
        patch.undo()
        yield child


def control(body, kind=wire.Kind.CONTROL, size=None):
    return wire.Header(kind, 9, wire.COORDINATOR, size or len(body)).encode(), body


def ask(child, *frames):
    child.router.send_multipart([b"client", *frames])
    client, header, body = child.router.recv_multipart()
    assert client == b"client"
    return wire.decode_header(header), body


def test_a_request_is_answered_under_its_envelope(child):
    header, body = ask(child, *control(DESCRIBE))
    assert (header.request_id, header.body_bytes) == (9, len(body))
    assert DescribeCoordinator().decode_reply(body).store_error is None


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ((), InvalidRequest),
        ((b"GET / HTTP/1.1", b""), InvalidRequest),
        (control(b"{"), InvalidRequest),
        (control(b'{"type":"GetMetadata"}'), InvalidRequest),
        (control(b'{"type":"DeleteTopic","id":-1}'), InvalidRequest),
        (control(b'{"x":' + b"[" * 100_000), InvalidRequest),
        (control(DESCRIBE, kind=wire.Kind.PRODUCE), InvalidRequest),
        (control(DESCRIBE, size=5), InvalidRequest),
        (control(b" " * (2 << 20)), MessageTooLarge),
    ],
)
def test_a_malformed_request_gets_a_named_error(child, frames, error):
    header, body = ask(child, *frames)
    assert header.kind is wire.Kind.ERROR
    assert type(wire.decode_error(body)) is error


def test_a_node_is_admitted_after_garbage_on_its_port(child):
    node = child.connect(f"tcp://{child.spec.address}")
    no_address = membership.encode(replace(REGISTER, address="\x1b[2J"))
    no_shards = membership.encode(replace(REGISTER, shard_addresses=()))
    for frames in ([b""], [b"\x01{"], [b"\x07{}"], [b"a", b"b"], [no_address], [no_shards]):
        node.send_multipart(frames)
    node.send(membership.encode(REGISTER))
    body = membership.decode_notice(node.recv()).body
    assert isinstance(body, Admitted)
    assert [each.address for each in body.snapshot.nodes] == ["a:1"]


def test_a_stop_releases_the_lease(tmp_path):
    with Child(tmp_path) as child:
        child.expect(ActiveCoordinator)
        child.pipe.sendall(msgspec.json.encode(Stop()) + b"\n")
        assert child.process.wait(30) == 0
    store = open_at(child.spec.store)
    assert metadata_log.decode_head(store.read(metadata_log.HEAD_KEY)).released
    store.close()


def test_a_store_that_cannot_open_is_fatal(tmp_path):
    (tmp_path / "notes.txt").write_text("This is no database.\n" * 100)
    with Child(tmp_path, store=f"sqlite:{tmp_path}/notes.txt") as child:
        assert "notes.txt" in child.expect(Fatal).reason
