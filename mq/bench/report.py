"""What a run tells: while it goes on, and at its end."""

from enum import StrEnum

from msgspec import Struct

from mq.bench.faults import ClusterChanges
from mq.bench.latency import Latency
from mq.bench.settings import Settings
from mq.bench.usage import Usage
from mq.bench.verification import Check


class Phase(StrEnum):
    FILLING = "filling"
    RUNNING = "running"
    CHECKING = "checking"


class Status(Struct, frozen=True):
    phase: Phase
    fraction: float
    messages_per_second: float
    """Since the status before."""


class Throughput(Struct, frozen=True):
    messages: int
    seconds: float
    """From the start to the last acknowledgement, or to the last record received."""

    messages_per_second: float
    megabytes_per_second: float
    """Of values, before compression, in millions of bytes."""

    @classmethod
    def of(cls, messages: int, seconds: float, size_bytes: int) -> "Throughput":
        rate = messages / seconds if messages else 0.0
        return cls(messages, round(seconds, 3), round(rate, 1), round(rate * size_bytes / 1e6, 2))


class Schedule(Struct, frozen=True):
    """How a fixed rate went."""

    messages: int
    held: bool
    """Whether all were acknowledged and received within 1% and 0.1 s of the duration."""


class Rereads(Struct, frozen=True):
    """What the consume workload read."""

    stored_bytes: int
    passes: float


class Report(Struct, frozen=True, kw_only=True):
    settings: Settings
    topic_config: dict[str, str]
    replicas: int
    directory: str | None
    ready_seconds: float | None
    """How long the temporary cluster took to start."""

    transports: tuple[str, ...]
    """The paths that the measured clients say carried their records: shm, tcp or both."""

    produced: Throughput | None
    consumed: Throughput | None
    schedule: Schedule | None
    rereads: Rereads | None
    acknowledgement: Latency | None
    """One sample for each burst of sends, from when its first was due to its last's answer."""

    end_to_end: Latency | None
    """Every message received, from when it was due to be sent. Only a fixed rate defines that."""

    upheaval: ClusterChanges | None
    """With more than one replica."""

    usage: Usage
    check: Check
