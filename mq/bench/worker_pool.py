"""The worker processes of a run, as their parent sees them."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Self

from mq.bench.job import Finish, Job, JobProgress, JobResult, Ready, Role, Start
from mq.node.children import python_command, python_environment
from mq.protocol.errors import Error, Failure

_POLL_SECONDS = 0.1


class WorkerProcess:
    def __init__(self, job: Job) -> None:
        self.role = job.role
        self.name = f"{job.role} {job.number}"
        self.ready = False
        self.messages = 0
        self.result: JobResult | None = None
        self.pipe, theirs = Pipe()
        with theirs:
            # A group of its own keeps Ctrl-C from it: the parent decides what to stop, and when.
            self.process = subprocess.Popen(
                python_command("mq.bench.worker", str(theirs.fileno())),
                env=python_environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pipe.send(job)

    def receive(self) -> None:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise Error(f"The benchmark's {self.name} died. Its own words are above.") from None
        match message:
            case Ready():
                self.ready = True
            case JobProgress():
                self.messages = max(self.messages, message.messages)
            case JobResult():
                self.result = message
                self.messages = message.messages
            case Failure():
                raise message.error()


class WorkerPool:
    """Leaving the `with` block ends every worker."""

    def __init__(self) -> None:
        self._workers: list[WorkerProcess] = []
        self._running: list[WorkerProcess] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the processes. Their results stay."""
        for worker in self._running:
            worker.process.kill()
        for worker in self._running:
            worker.process.wait()
            worker.pipe.close()
        self._running.clear()

    def start(self, jobs: list[Job]) -> None:
        """Start a process for each job, and wait until all are connected."""
        for job in jobs:
            self._running.append(worker := WorkerProcess(job))
            self._workers.append(worker)
        self.wait_until(lambda: all(worker.ready for worker in self._workers), lambda: None)

    def send(self, message: Start | Finish) -> None:
        for worker in self._running:
            # One that has died is reported when its pipe is next read.
            with suppress(ConnectionError):
                worker.pipe.send(message)

    def wait_until(self, condition: Callable[[], bool], meanwhile: Callable[[], None]) -> None:
        """Take in what the workers say. A worker's error is raised here."""
        by_pipe: dict[object, WorkerProcess] = {worker.pipe: worker for worker in self._running}
        while not condition():
            for pipe in wait([worker.pipe for worker in self._running], _POLL_SECONDS):
                by_pipe[pipe].receive()
            meanwhile()

    def messages(self, role: Role) -> int:
        return sum(worker.messages for worker in self._workers if worker.role == role)

    def has_finished(self, role: Role) -> bool:
        return all(worker.result for worker in self._workers if worker.role == role)

    def results(self, role: Role) -> list[JobResult]:
        return [each.result for each in self._workers if each.role == role and each.result]

    def pids(self) -> dict[str, int]:
        return {worker.name: worker.process.pid for worker in self._running}
