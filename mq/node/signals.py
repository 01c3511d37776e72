"""The signals that ask a node to stop, counted, and turned into a wake-up of its loop."""

import os
import signal
from contextlib import ExitStack

from mq.transport.loop import Loop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    def __init__(self, loop: Loop, cleanup: ExitStack) -> None:
        self.count = 0
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        cleanup.callback(os.close, reader)
        cleanup.callback(os.close, writer)
        cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        loop.watch(reader, lambda: os.read(reader, 64))
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in STOP_SIGNALS:
            if not (number == signal.SIGHUP and under_nohup):
                cleanup.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, frame: object) -> None:
        self.count += 1
