"""What the harness needs of a running broker, whichever system it is."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path

from mq.bench import Settings
from perf.cell import BrokerSpec


class Broker(ABC):
    """Ready once it is made. Closing `cleanup` ends its processes."""

    servers: str
    ready_seconds: float
    """From launching its processes until every node serves."""

    def __init__(self, spec: BrokerSpec, folder: Path, cleanup: ExitStack) -> None:
        self.spec = spec
        self.folder = folder
        self._start(cleanup)

    @abstractmethod
    def _start(self, cleanup: ExitStack) -> None: ...

    @abstractmethod
    def pids(self) -> dict[str, int]:
        """Those of all its processes, by name."""

    @abstractmethod
    def create(self, topic: str, load: Settings) -> None:
        """Make a topic that has a replica on every node, and is bounded as `load` says."""

    @abstractmethod
    def stored(self, topic: str) -> int:
        """How many messages the topic has taken, by the broker's own count."""

    def empty(self, topic: str) -> None:
        """Drop what a warm-up wrote, so that retention has no more to do than in mq's runs."""
        return

    def delete(self, topic: str) -> None:
        """Free the topic's disk space. Only a broker that serves several runs needs to."""
        return
