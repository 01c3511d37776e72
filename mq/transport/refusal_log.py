"""The log of what a process turns away, which a flood of refusals cannot fill."""

import logging
import math
import time

logger = logging.getLogger(__name__)

_WINDOW_SECONDS = 10.0
_LINES_PER_WINDOW = 10


class RefusalLog:
    """In each window it writes a few different lines, and counts the rest."""

    def __init__(self) -> None:
        self._written: set[str] = set()
        self._left_out = 0
        self._window_end = -math.inf

    def add(self, line: str) -> None:
        if (now := time.monotonic()) >= self._window_end:
            if self._left_out:
                logger.warning("%d earlier refusals were left out of this log.", self._left_out)
            self._written.clear()
            self._left_out, self._window_end = 0, now + _WINDOW_SECONDS
        if line in self._written or len(self._written) >= _LINES_PER_WINDOW:
            self._left_out += 1
        else:
            self._written.add(line)
            logger.warning("Refused: %s", line)
