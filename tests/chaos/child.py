"""A client in a process of its own, so that it can be killed and paused, and what it tells."""

import signal
import subprocess

import msgspec

from tests.chaos.apart import ROOT, python_command
from tests.faults.load import PATIENCE_SECONDS


class Child:
    """It runs a module, which tells `events`, a union of tagged structs."""

    def __init__(self, name, folder, events, module, *arguments):
        self.name = name
        self._decoder = msgspec.json.Decoder(events)
        self._told = folder / f"{name}.events"
        self._read_bytes = 0
        command = python_command("-m", module, *arguments)
        with self._told.open("wb") as told, (folder / f"{name}.log").open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, stdout=told, stderr=log, start_new_session=True
            )

    def note(self, event):
        raise NotImplementedError

    def catch_up(self):
        """Note the whole lines that it has written since the last call."""
        with self._told.open("rb") as told:
            told.seek(self._read_bytes)
            lines, newline, _ = told.read().rpartition(b"\n")
        self._read_bytes += len(lines + newline)
        for event in self._decoder.decode_lines(lines):
            self.note(event)

    def follow(self):
        """Catch up with one that must be running."""
        assert self.process.poll() is None, f"{self.name} has died: see its log"
        self.catch_up()

    def end(self, signal_number):
        self.process.send_signal(signal_number)
        status = self.process.wait(PATIENCE_SECONDS)
        assert status == 0 or signal_number == signal.SIGKILL, f"{self.name} exited with {status}"
        self.catch_up()
