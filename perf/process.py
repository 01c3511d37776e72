"""A program that the harness starts: it is killed afterwards, and never outlives the harness."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from select import select
from typing import Self

from perf.cell import Failed

ROOT = Path(__file__).parents[1]
_LAST_LINES = 6


def python_program(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


class Program:
    """Its output goes to `log`. One that `talks` has pipes for stdin and stdout instead."""

    def __init__(self, name: str, command: Sequence[str], log: Path, talks: bool = False) -> None:
        self.name = name
        self.log = log
        with log.open("wb") as output:
            # A session of its own keeps Ctrl-C from it: the harness decides what ends when.
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                cwd=ROOT,
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self.process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, suppress(ProcessLookupError):
            if self.process.returncode is None:
                os.killpg(self.pid, signal.SIGKILL)

    def tell(self, line: bytes) -> None:
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), line + b"\n")

    def speaks_within(self, seconds: float) -> bool:
        assert self.process.stdout
        return bool(select([self.process.stdout], [], [], seconds)[0])

    def hear(self) -> bytes:
        assert self.process.stdout
        line: bytes = self.process.stdout.readline()
        if not line:
            raise self.failure("ended early")
        return line

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"exited with {self.process.returncode}")

    def wait_for_log(self, words: str) -> None:
        while words not in self.log.read_text(errors="replace"):
            self.check_running()
            time.sleep(0.02)

    def wait_for_success(self) -> None:
        if self.process.wait():
            raise self.failure(f"exited with {self.process.returncode}")

    def failure(self, what: str) -> Failed:
        lines = self.log.read_text(errors="replace").splitlines()
        # The frames of a stack trace are indented, in Java and in Python.
        said = [line for line in lines if not line[:1].isspace()][-_LAST_LINES:]
        return Failed(f"{self.name} {what}: {' / '.join(said)}")
