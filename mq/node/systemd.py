"""Tells systemd how a node is doing, by the datagrams of sd_notify(3)."""

import logging
import os
import socket
import time
from typing import Self

logger = logging.getLogger(__name__)

_EXTENSION_SECONDS = 60
_LONGEST_BEAT_SECONDS = 5.0


class Systemd:
    """Without an address it says nothing. It never blocks: what is not taken is sent again."""

    def __init__(self, address: str | None = None, watchdog_seconds: float | None = None) -> None:
        self._address = "\0" + address[1:] if address and address[0] == "@" else address
        self._watched = watchdog_seconds is not None
        self._beat_seconds = min((watchdog_seconds or float("inf")) / 3, _LONGEST_BEAT_SECONDS)
        self._beat_at = 0.0
        self._status = ""
        self._unsent: dict[str, object] = {}
        self._warned = False

    @classmethod
    def from_environment(cls) -> Self:
        """The variables are removed, since they are not meant for this process's children."""
        address, watchdog_us, watched_pid = (
            os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        watched = watchdog_us.isdecimal() and watched_pid in ("", str(os.getpid()))
        return cls(address or None, int(watchdog_us) / 1e6 if watched else None)

    @property
    def listening(self) -> bool:
        return self._address is not None

    def ready(self) -> None:
        self._send(READY=1)

    def stopping(self) -> None:
        self._send(STOPPING=1)

    def report(self, status: str, *, recovering: bool = False) -> None:
        """Call on every turn of the loop. While logs are recovered, a start does not time out."""
        variables: dict[str, object] = {}
        if status != self._status:
            self._status = status
            variables["STATUS"] = " ".join(status.split())
        if (now := time.monotonic()) >= self._beat_at:
            self._beat_at = now + self._beat_seconds
            if self._watched:
                variables["WATCHDOG"] = 1
            if recovering:
                variables["EXTEND_TIMEOUT_USEC"] = _EXTENSION_SECONDS * 1_000_000
        self._send(**variables)

    def _send(self, **variables: object) -> None:
        self._unsent |= variables
        if not (self._address and self._unsent):
            return
        text = "\n".join(f"{name}={value}" for name, value in self._unsent.items())
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
            self._unsent.clear()
        except OSError as error:
            if not (self._warned or isinstance(error, BlockingIOError)):
                self._warned = True
                logger.warning("Cannot notify systemd at %r: %s.", self._address, error)
