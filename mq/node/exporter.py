"""Keeps a node's exporter running. Whatever becomes of it, the rest of the node goes on."""

import logging

from mq.node.children import LONGEST_SLEEP_SECONDS, Child
from mq.node.launcher import Launcher
from mq.protocol.errors import Unavailable

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_STARTS = 2.0


def keep_exporter(launcher: Launcher) -> None:
    """Start it, and again whenever it fails. It is killed last of all, so probes see the stop."""
    keeper = _Keeper(launcher)
    keeper.look()
    launcher.loop.every(LONGEST_SLEEP_SECONDS, keeper.look)


class _Keeper:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._child: Child | None = None
        self._start_at = 0.0

    def look(self) -> None:
        if self._child and (cause := self._child.failure()):
            logger.error("Restarting the exporter: %s.", cause)
            self._child.kill()
            self._child = None
        if self._child is None and (now := self._launcher.clock.now()) >= self._start_at:
            self._start_at = now + _SECONDS_BETWEEN_STARTS
            try:
                self._child = self._launcher.exporter()
            except Unavailable as error:
                logger.error("%s", error)
