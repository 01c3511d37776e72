"""A cell: one broker under one load. Each figure of the report comes from the runs of one cell."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from mq.bench import Settings, Workload


class System(StrEnum):
    MQ = "mq"
    KAFKA = "Kafka"
    NATS = "NATS JetStream"
    BARE = "bare pipeline"


class Driver(StrEnum):
    """What puts the load on. The values are how the report names them."""

    NONE = "none: the broker is only started"
    BENCH = "mq bench"
    REPLAY = "mq bench, beside a consumer of cold data"
    RESTART = "mq bench, then SIGKILL"
    WAITING = "mq.aio"
    LIGHT_KAFKA = "light driver, Kafka's protocol"
    LIGHT_NATIVE = "light driver, mq's protocol"
    ONE_BY_ONE = "mq.Producer"
    CONFLUENT = "confluent-kafka"
    JAVA_TOOL = "Java perf tool"
    JAVA = "Java client"
    JNATS = "jnats"
    BARE = "ready-made buffers"


class BrokerSpec(Struct, frozen=True):
    system: System
    nodes: int = 1
    in_memory: bool = False
    """Whether its data is on tmpfs."""

    variant: (
        Literal["metrics", "curve", "syncing", "listener", "synced", "synced-listener"] | None
    ) = None
    config: tuple[tuple[str, str], ...] = ()
    """mq's node settings that are not the defaults."""


class Share(Struct, frozen=True):
    """A rate that is a fraction of the highest median among other cells."""

    fraction: float
    of: tuple[str, ...]


class Cell(Struct, frozen=True):
    name: str
    broker: BrokerSpec
    driver: Driver
    load: Settings
    """In the bench's terms, whichever the driver."""

    tuning: dict[str, str] = field(default_factory=dict)
    """A peer's client settings, by that client's names."""

    share: Share | None = None
    waiting: int = 0
    """How many producers, all in one process, wait for each acknowledgement."""

    batch_records: int = 1
    from_disk: bool = False
    """Whether a backlog is dropped from the page cache before each pass over it."""

    @property
    def reads_backlog(self) -> bool:
        return self.load.workload is Workload.CONSUME and self.driver is not Driver.BENCH


class Cost(Struct, frozen=True, omit_defaults=True):
    """One figure of a feature, and its goal if it has one."""

    work: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None


Feature = Callable[[Path, float], Iterable[Cost]]
"""Takes the folder for its cluster's data, and the seconds to measure for."""


class Scenario(Struct, frozen=True):
    """Cells that take turns, so that the machine's noise falls on all alike; or one feature."""

    name: str
    cells: tuple[Cell, ...] = ()
    seconds: float = 30.0
    rounds: int = 3
    feature: Feature | None = None


class Failed(Exception):
    """A run, or its set-up, gave no figure. The message says why."""
