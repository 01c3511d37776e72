"""What the harness needs of a running broker, whichever system it is."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from mq.bench import Settings


class Broker(ABC):
    """Ready once it is made. The `ExitStack` that it was given ends its processes."""

    servers: str
    folder: Path

    @abstractmethod
    def pids(self) -> dict[str, int]:
        """Those of all its processes, by name."""

    @abstractmethod
    def create(self, topic: str, load: Settings) -> None:
        """Make a topic that is bounded and synced as `load` says."""

    @abstractmethod
    def stored(self, topic: str) -> int | None:
        """How many messages the topic has taken, by the broker's own count if it keeps one."""

    def empty(self, topic: str) -> None:
        """Drop what a long warm-up wrote, which only Kafka needs."""
        return

    def drop_from_cache(self) -> None:
        os.sync()
        for path in self.folder.rglob("*.log"):
            with path.open("rb") as segment:
                os.posix_fadvise(segment.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Device(Broker):
    """No broker at all: the driver takes `servers` for a folder, and writes there itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.servers = str(folder)

    def pids(self) -> dict[str, int]:
        return {}

    def create(self, topic: str, load: Settings) -> None:
        return

    def stored(self, topic: str) -> None:
        return None
