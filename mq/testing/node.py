"""One node that this process has launched."""

import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from mq.node.children import python_command, python_environment
from mq.node.config import SETTINGS
from mq.node.config_sources import variable_of
from mq.process.discovery import processes_under
from mq.protocol.errors import Unavailable

TIMEOUT_SECONDS = 60.0
_LAST_LINES = 15


class LocalNode:
    def __init__(
        self,
        settings: Mapping[str, object],
        prefix: Sequence[str],
        log_file: Path | None,
        parent: Executor,
    ) -> None:
        """Launch a node. It dies when the thread of `parent` does, or this whole process."""
        self._name = f"Node {settings['node_id']}"
        self._log_file = log_file
        self._log_start = log_file.stat().st_size if log_file and log_file.exists() else 0
        self._ready = False
        arguments = str(os.getpid()), msgspec.json.encode(settings, enc_hook=str).decode()
        environment = python_environment()
        for setting in SETTINGS:
            environment.pop(variable_of(setting), None)
        with ExitStack() as cleanup:
            self._process = parent.submit(
                subprocess.Popen,
                [*prefix, *python_command("mq.node", *arguments)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=cleanup.enter_context(log_file.open("ab")) if log_file else None,
                start_new_session=True,
            ).result()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        stdout = self._process.stdout
        assert stdout
        if self._ready:
            return
        if not _readable(stdout.fileno()):
            raise self._failure(f"was not ready within {TIMEOUT_SECONDS:g} s")
        if not stdout.readline():
            self.wait()
            raise self._failure("did not start")
        self._ready = True

    def processes(self) -> dict[str, int]:
        return processes_under(self._process.pid) if self.running else {}

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        try:
            return self._process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not exit within {TIMEOUT_SECONDS:g} s") from None

    def kill(self) -> None:
        """SIGKILL to all its processes at one instant. Returns when they are gone."""
        with ExitStack() as cleanup:
            exits = []
            if self.running:
                for child in psutil.Process(self._process.pid).children():
                    with suppress(ProcessLookupError):
                        exits.append(os.pidfd_open(child.pid))
                        cleanup.callback(os.close, exits[-1])
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait()
            if not all(map(_readable, exits)):
                raise self._failure("has a process that SIGKILL does not end")
        assert self._process.stdout
        self._process.stdout.close()

    def _failure(self, what: str) -> Unavailable:
        if not self._log_file:
            return Unavailable(f"{self._name} {what}. Its log above has the cause.")
        lines = self._log_file.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
        return Unavailable(
            "\n".join([f"{self._name} {what}. Its log ends:", *lines[-_LAST_LINES:]])
        )


def _readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(TIMEOUT_SECONDS * 1000))
