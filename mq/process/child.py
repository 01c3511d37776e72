"""How every child of a supervisor starts, and its end of the pipe."""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

import msgspec

from mq.process.logs import configure_logging
from mq.process.supervision import (
    STATUS_INTERVAL,
    ChildSpec,
    ChildStatus,
    FromChild,
    KafkaReport,
    ToChild,
    Update,
)
from mq.transport.loop import Loop
from mq.transport.pipe import Pipe

Spec = TypeVar("Spec", bound=ChildSpec)

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

GC_THRESHOLD = 50_000
"""Steady traffic frees what it allocates, and then never starts a collection. At Python's default,
a coordinator takes 690 ms to load 50,000 partitions, and at this 270 ms."""

_SWITCH_SECONDS = 0.0005
"""How long a helper thread may keep the GIL from the loop. Python's default is 5 ms."""


def start_child(spec_type: type[Spec], role: Callable[[Spec], str]) -> Spec:
    """Read this process's spec and bind its life to the supervisor's."""
    spec = msgspec.json.decode(sys.argv[1], type=spec_type)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != spec.supervisor_pid:
        sys.exit(1)
    # A terminal or an init system signals the whole group; the supervisor orders the stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # Left alone, glibc returns each large frame to the kernel and faults it in again.
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    configure_logging(spec.log_level, spec.log_format, spec.node_id, role(spec))
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_SECONDS)
    return spec


def pin_loop(cpus: frozenset[int]) -> None:
    """Move this thread alone. Call it once ZeroMQ's threads run: they stay on the helpers' CPUs."""
    os.sched_setaffinity(0, cpus)


class SupervisorLink:
    """A child's end of the pipe: it passes on updates, sends its status, and knows when to stop."""

    def __init__(self, loop: Loop, spec: ChildSpec, on_update: Callable[[Update], object]) -> None:
        self.kafka_report: KafkaReport | None = None
        """Only a router is given it."""

        self.disk_full = False
        """Set by a shard, for its next sign of life."""

        self._pipe = Pipe(loop, spec.pipe_fd, msgspec.json.Decoder(ToChild), self._receive)
        self._on_update = on_update
        self._revision = 0
        self._told_to_stop = False
        loop.every(STATUS_INTERVAL, self._send_status)
        self._send_status()

    @property
    def running(self) -> bool:
        return not (self._told_to_stop or self._pipe.closed)

    def send(self, message: FromChild) -> None:
        self._pipe.send(message)

    def settled(self, revision: int) -> None:
        """Say that this process has fully acted on the metadata up to `revision`."""
        if revision > self._revision:
            self._revision = revision
            self._send_status()

    def _send_status(self) -> None:
        self._pipe.send(ChildStatus(self._revision, self.disk_full))

    def _receive(self, message: ToChild) -> None:
        if isinstance(message, Update):
            self._on_update(message)
        elif isinstance(message, KafkaReport):
            self.kafka_report = message
        else:
            self._told_to_stop = True
