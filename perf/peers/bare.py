"""The limit of mq's shape: socket, shared memory, file, acknowledgement, and nothing else."""

import os
from contextlib import ExitStack

import psutil

from mq.bench import Settings
from mq.testing.ports import reserved_port
from perf.broker import Broker
from perf.process import Program, python_program


class Bare(Broker):
    """It has one log, which is made when the one topic is."""

    def _start(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.servers = f"127.0.0.1:{cleanup.enter_context(reserved_port())}"
        self.ready_seconds = 0.0

    def pids(self) -> dict[str, int]:
        (router,) = psutil.Process(self._server.pid).children()
        return {"router": router.pid, "shard": self._server.pid}

    def create(self, topic: str, load: Settings) -> None:
        self._size_bytes = load.size_bytes
        (self.folder / topic).mkdir()
        syncs = ["sync"] if self.spec.variant == "syncing" else []
        arguments = self.servers, str(self.folder / topic), str(load.keep_bytes), *syncs
        command = python_program("perf.peers.bare_server", *arguments)
        server = Program("The bare pipeline", command, self.folder / "bare.log")
        self._server = self._cleanup.enter_context(server)
        server.wait_for_log("listening")

    def stored(self, topic: str) -> int:
        start = max(map(int, os.listdir(self.folder / topic)))
        return (start + (self.folder / topic / str(start)).stat().st_size) // self._size_bytes
