"""One NATS server with JetStream on files, and the two calls of its API that the harness makes."""

import socket
import time
from contextlib import ExitStack

import msgspec
from msgspec import Struct

from mq.bench import Settings
from mq.testing.ports import reserved_port
from perf.broker import Broker
from perf.cell import Failed
from perf.peers.install import nats_server
from perf.process import Program


class _State(Struct):
    last_seq: int


class _StreamInfo(Struct):
    state: _State | None = None
    error: object = None


class Nats(Broker):
    def _start(self, cleanup: ExitStack) -> None:
        self._port = cleanup.enter_context(reserved_port())
        self.servers = f"127.0.0.1:{self._port}"
        command = [nats_server(), "--addr", "127.0.0.1", "--port", str(self._port)]
        command += ["--jetstream", "--store_dir", str(self.folder)]
        began = time.monotonic()
        self._server = cleanup.enter_context(Program("nats", command, self.folder / "nats.log"))
        self._server.wait_for_log("Server is ready")
        self.ready_seconds = time.monotonic() - began

    def pids(self) -> dict[str, int]:
        return {self._server.name: self._server.pid}

    def create(self, topic: str, load: Settings) -> None:
        config = {"name": topic, "storage": "file", "max_bytes": load.keep_bytes}
        self._call(f"CREATE.{topic}", msgspec.json.encode(config))

    def stored(self, topic: str) -> int:
        return self._call(f"INFO.{topic}", b"").last_seq

    def _call(self, verb: str, body: bytes) -> _State:
        request = b"PUB $JS.API.STREAM.%s reply %d\r\n%s\r\n" % (verb.encode(), len(body), body)
        with (
            socket.create_connection(("127.0.0.1", self._port)) as link,
            link.makefile("rb") as lines,
        ):
            link.sendall(b'CONNECT {"verbose":false}\r\nSUB reply 1\r\n' + request)
            reply = next((line for line in lines if line.startswith(b"{")), b"{}")
        info = msgspec.json.decode(reply, type=_StreamInfo)
        if info.state is None:
            raise Failed(f"JetStream refused {verb}: {info.error}")
        return info.state
