"""The main program of a producer or consumer process. Its argument is the pipe to its parent."""

import gc
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from mq.bench.consuming import Following, Rereading
from mq.bench.job import Job, Load, Outcome, Progress, Ready, Start
from mq.bench.producing import Producing
from mq.bench.settings import Workload
from mq.protocol.errors import Error, Failure

_PROGRESS_SECONDS = 0.25


class _Worker:
    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._sending = threading.Lock()

    def work(self) -> None:
        try:
            load = self._prepare(self._parent.recv())
            # The pool of values is tens of thousands of objects, which no collection need visit.
            gc.freeze()
            threading.Thread(target=self._report_progress, args=[load], daemon=True).start()
            self._send(Ready())
            start: Start = self._parent.recv()
            time.sleep(max(0.0, start.at - time.monotonic()))
            self._send(load.run(start.at))
        except Error as error:
            self._send(Failure.of(error))
        # Stay until the parent has read this process's CPU time.
        while True:
            self._parent.recv()

    def _prepare(self, job: Job) -> Load:
        if job.role == "producer":
            return Producing(job)
        if job.settings.workload is Workload.CONSUME:
            return Rereading(job)
        return Following(job, self._parent)

    def _report_progress(self, load: Load) -> None:
        while True:
            time.sleep(_PROGRESS_SECONDS)
            self._send(Progress(load.done))

    def _send(self, message: Ready | Progress | Outcome | Failure) -> None:
        with self._sending:
            try:
                self._parent.send(message)
            except ConnectionError:
                os._exit(1)


if __name__ == "__main__":
    try:
        _Worker(Connection(int(sys.argv[1]))).work()
    except (EOFError, ConnectionError):
        # The parent is gone, and nobody wants what is still buffered.
        os._exit(1)
