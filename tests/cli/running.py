"""Runs the real `mq` command."""

import os
import pty
import subprocess
import sys
import tty
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from json import loads

COMMAND = [sys.executable, "-m", "mq"]


@dataclass
class Result:
    code: int
    out: bytes
    err: str

    @property
    def lines(self):
        assert self.code == 0, self.err
        return self.out.decode().splitlines()

    def json(self):
        return loads(self.out)

    def refusal(self, code):
        """The one line that a mistake gets."""
        assert self.code == code, self.err
        (line,) = self.err.splitlines()
        assert line.startswith("Error: ")
        return line


class Mq:
    def __init__(self, servers, **variables):
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("MQ_")}
        self.environment = inherited | {"MQ_SERVERS": servers} | variables

    def __call__(self, *arguments, stdin=b""):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=self.environment
        )
        return Result(done.returncode, done.stdout, done.stderr.decode())

    @contextmanager
    def start(self, *arguments, **streams):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        command = [*COMMAND, *map(str, arguments)]
        with subprocess.Popen(command, env=self.environment, bufsize=0, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def on_terminal(self, *arguments, typed=b""):
        """The exit code, and all that a terminal would be sent."""
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        with self.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            os.write(ours, typed)
            shown = b""
            with suppress(OSError):
                while chunk := os.read(ours, 65536):
                    shown += chunk
            os.close(ours)
            return process.wait(), shown


def read_until(stream, marker):
    """What a process has printed, up to the end of the line with the marker."""
    text = ""
    while marker not in text:
        line = stream.readline()
        assert line, f"it ended without {marker!r}:\n{text}"
        text += line.decode()
    return text
