"""A cell: one broker under one load. Each figure of the report comes from the runs of one cell."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path

from msgspec import Struct, field

from mq.bench import Settings

ALLOWANCE_BYTES = 5 * 10**9


class System(StrEnum):
    MQ = "mq"
    KAFKA = "Kafka"
    DEVICE = "the device"


class Driver(StrEnum):
    """What puts the load on. The values are how the report names them."""

    NONE = "none"
    BENCH = "mq bench"
    SEARCH = "mq bench, at one rate after another"
    REPLAY = "mq bench, beside a consumer of cold data"
    LIGHT_KAFKA = "light driver for Kafka's protocol"
    LIGHT_NATIVE = "light driver for mq's protocol"
    WAITING = "mq.aio"
    ONE_BY_ONE = "mq.Producer"
    CONFLUENT = "confluent-kafka"
    JAVA_PRODUCER = "Java producer"
    JAVA_CONSUMER = "Java consumer"
    DIRECT_WRITES = "direct writes"

    @property
    def is_java(self) -> bool:
        return self in (Driver.JAVA_PRODUCER, Driver.JAVA_CONSUMER)

    @property
    def speaks_kafka(self) -> bool:
        return self.is_java or self in (Driver.LIGHT_KAFKA, Driver.CONFLUENT)


class Cell(Struct, frozen=True, omit_defaults=True):
    work: str
    """Cells of the same work differ in the broker and in whether it syncs."""

    driver: Driver
    load: Settings
    """In the bench's terms, whichever the driver."""

    system: System = System.MQ
    synced: bool = True
    """Whether a record is on the disk before it is acknowledged."""

    nodes: int = 1
    tuning: dict[str, str] = field(default_factory=dict)
    """A Kafka client's settings, by that client's names."""

    waiting: int = 0
    """How many producers, all in one process, wait for each acknowledgement."""

    batch_records: int = 1
    """In each of the light driver's requests."""

    allowance_bytes: int = ALLOWANCE_BYTES
    """What all replicas of its topic may take on the disk."""

    warm_up_seconds: float = 0.0
    """The longest that a JVM which is new to this work is given to level off."""

    @property
    def name(self) -> str:
        """It says whether the broker syncs only where that is not its default."""
        match self.system:
            case System.MQ:
                return f"{self.work}-mq{'' if self.synced else '-unsynced'}"
            case System.KAFKA:
                return f"{self.work}-kafka{'-synced' if self.synced else ''}"
            case System.DEVICE:
                return self.work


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
    seconds: float = 3.0
    rounds: int = 2
    feature: Feature | None = None
    set_up_seconds: float = 0.0
    """About what the feature takes beyond `seconds`."""


class Failed(Exception):
    """A run, or its set-up, gave no figure. The message says why."""
