"""The main program of a producer or consumer process. Its argument is the pipe to its parent."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection

from mq.bench.consuming import Following, Rereading
from mq.bench.job import Job, JobProgress, JobResult, Load, Ready, Start
from mq.bench.producing import Producing
from mq.bench.settings import Workload
from mq.protocol.errors import Error, Failure

_PROGRESS_SECONDS = 0.25


class _Worker:
    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def work(self) -> None:
        try:
            load = self._prepare(self._parent.recv())
            # The pool of values is tens of thousands of objects, which no collection need visit.
            gc.freeze()
            self._parent.send(Ready())
            start: Start = self._parent.recv()
            time.sleep(max(0.0, start.at - time.monotonic()))
            self._parent.send(self._run(load, start.at))
        except Error as error:
            self._parent.send(Failure.of(error))
        # Stay until the parent has read this process's CPU time.
        while True:
            self._parent.recv()

    def _prepare(self, job: Job) -> Load:
        if job.role == "producer":
            return Producing(job)
        if job.settings.workload is Workload.CONSUME:
            return Rereading(job)
        return Following(job, self._parent)

    def _run(self, load: Load, start: float) -> JobResult:
        """The load gets the second thread, as a main thread in company cannot pump a client."""
        running = ThreadPoolExecutor(1).submit(load.run, start)
        while not wait([running], _PROGRESS_SECONDS).done:
            self._parent.send(JobProgress(load.done))
        return running.result()


if __name__ == "__main__":
    try:
        _Worker(Connection(int(sys.argv[1]))).work()
    except (EOFError, ConnectionError):
        # The parent is gone, and nobody wants what is still buffered.
        os._exit(1)
