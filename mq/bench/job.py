"""What a worker process is given, what it does, and what it reports."""

from typing import Literal, Protocol

from msgspec import Struct

from mq.bench.settings import Settings

Role = Literal["producer", "consumer"]


class Job(Struct, frozen=True):
    role: Role
    number: int
    settings: Settings
    servers: str
    credentials: str | None
    topic: str


class JobResult(Struct, frozen=True):
    messages: int
    """Acknowledged or received since the start."""

    finished_at: float
    """By `time.monotonic`, which is one clock for all processes of a machine."""

    latencies: bytes
    """An encoded `LatencyCounts`."""

    transports: frozenset[str]
    """The paths that carried its records at the end."""


class Load(Protocol):
    """A worker's work. Once made, it is connected and ready to start."""

    done: int
    """The messages so far. Another thread reads it, to report progress."""

    def run(self, start: float) -> JobResult: ...


# To a worker.


class Start(Struct, frozen=True):
    at: float


class Finish(Struct, frozen=True):
    """For a consumer that follows producers: they are done, and its partitions end here."""

    end_offsets: list[int]


# From a worker, which also sends its `JobResult` or a `Failure`.


class Ready(Struct, frozen=True):
    pass


class JobProgress(Struct, frozen=True):
    messages: int
