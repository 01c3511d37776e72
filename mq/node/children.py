"""One child process as its supervisor sees it, and the pace at which dead ones are replaced."""

import os
import signal
import site
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from mq.machine.cpu_list import Cpus
from mq.node.signals import STOP_SIGNALS
from mq.process.supervision import ChildSpec, ChildStatus, FromChild, ToChild
from mq.protocol.errors import Unavailable
from mq.transport.loop import Loop
from mq.transport.pipe import Pipe

LONGEST_SLEEP_SECONDS = 0.25
QUIET_SECONDS = 1.0
HUNG_SECONDS = 5.0
HUNG_AT_START_SECONDS = 60.0

_STABLE_SECONDS = 5.0
_MAX_SHORT_RUNS = 10
_MAX_RESTART_DELAY_SECONDS = 1.0

_FROM_CHILD = msgspec.json.Decoder(FromChild)


def python_command(module: str, *arguments: str) -> list[str]:
    """`-P` keeps the working folder, which may hold anything, off the module path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """The environment in which another interpreter finds this same mq, from any folder."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    root = str(Path(__file__).parents[2])
    if root not in (*site.getsitepackages(), site.getusersitepackages()):
        paths.insert(0, root)
    return os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, paths)))}


class AwakeClock:
    """Stands still while this process is paused, when its children may well be paused too."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, 1.5 * LONGEST_SLEEP_SECONDS)
        return self._seconds


class Child:
    def __init__(
        self,
        name: str,
        loop: Loop,
        clock: AwakeClock,
        receive: Callable[[FromChild], object],
        *,
        started_at_revision: int,
    ) -> None:
        """A child counts as starting until a `ChildStatus` has `started_at_revision` or more."""
        self.name = name
        self.revision = 0
        self.starting = True
        self.disk_full = False
        self._clock = clock
        self._heard_at = clock.now()
        self._receive = receive
        self._started_at_revision = started_at_revision
        ours, self._theirs = socket.socketpair()
        self.pipe_fd = self._theirs.fileno()
        self._pipe = Pipe(loop, ours.detach(), _FROM_CHILD, self._hear)

    def spawn(
        self, module: str, spec: ChildSpec, folder: Path, fds: Iterable[int], cpus: Cpus
    ) -> None:
        # Inheriting both masks leaves no moment in which the child could start an unpinned
        # thread, or die of a Ctrl-C that it has yet to ignore.
        own_signals = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        own_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cpus)
        try:
            self._process = subprocess.Popen(
                python_command(module, msgspec.json.encode(spec).decode()),
                cwd=folder,
                env=python_environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=[spec.pipe_fd, spec.listener_fd, *fds],
            )
        except OSError as error:
            raise Unavailable(f"Cannot start {self.name}: {error}.") from None
        finally:
            os.sched_setaffinity(0, own_cpus)
            signal.pthread_sigmask(signal.SIG_SETMASK, own_signals)
            self._theirs.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """Known only after the child's last words have been read."""
        return self._process.poll() if self._pipe.closed else None

    @property
    def gone(self) -> bool:
        return self.exit_code is not None

    @property
    def exiting(self) -> bool:
        return self._pipe.closed and not self.gone

    @property
    def responsive(self) -> bool:
        return not self._pipe.closed and (self.starting or self._silence() <= QUIET_SECONDS)

    def failure(self) -> str | None:
        """Why a child that should be running must be replaced, if it must."""
        if (code := self.exit_code) is not None:
            how = f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
            return f"{self.name} {how}"
        limit = HUNG_AT_START_SECONDS if self.starting else HUNG_SECONDS
        return f"{self.name} was silent for {limit:g} s" if self._silence() > limit else None

    def send(self, message: ToChild) -> None:
        self._pipe.send(message)

    def kill(self) -> None:
        """It may live on for a while, in a system call. Nothing more is heard from it."""
        self._process.kill()
        self._pipe.close()

    def reap(self) -> None:
        self._process.wait()

    def _silence(self) -> float:
        return self._clock.now() - self._heard_at

    def _hear(self, message: FromChild) -> None:
        self._heard_at = self._clock.now()
        if isinstance(message, ChildStatus):
            self.revision, self.disk_full = message.revision, message.disk_full
            self.starting &= message.revision < self._started_at_revision
        else:
            self._receive(message)


class Restarts:
    """The first restart comes at once. Short runs in a row wait longer, and end the node."""

    def __init__(self, now: float) -> None:
        self.due: float | None = None
        self._started_at = now
        self._short_runs = 0

    def schedule(self, cause: str, now: float) -> None:
        if now - self._started_at >= _STABLE_SECONDS:
            self._short_runs = 0
        delay = min(0.05 * (2**self._short_runs - 1), _MAX_RESTART_DELAY_SECONDS)
        self._short_runs += 1
        if self._short_runs >= _MAX_SHORT_RUNS:
            raise Unavailable(
                f"Giving up after {_MAX_SHORT_RUNS} failures in a row: {cause}. "
                "The log above has the cause."
            )
        self.due = now + delay

    def done(self, now: float) -> None:
        self.due = None
        self._started_at = now
