"""The results file: every run as it was measured. The page is made from nothing else."""

import statistics
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from mq.bench.latency import Latency
from mq.bench.usage import Usage
from perf.cell import Cell, Cost, Failed
from perf.machine import Machine

VERSION = 3


class Attempt(Struct, frozen=True):
    """One try at the requirement."""

    rate: float
    seconds: float
    p99_ms: float | None
    shortfall: str | None
    """Why the rate did not hold, if it did not."""


class WarmUp(Struct, frozen=True):
    seconds: float
    levelled: bool
    rates: tuple[int, ...]
    """Of its slices, in order."""


class Measurement(Struct, frozen=True, kw_only=True, omit_defaults=True):
    messages: int
    """Acknowledged in `seconds`, or read where the load is only reading."""

    seconds: float
    path: str
    """What carried the records, as the clients tell it: tcp or shm."""

    usage: Usage
    held: bool | None = None
    """At a fixed rate: whether everything was sent and received in time."""

    latency: Latency | None = None
    """End to end, from when each message was due."""

    attempts: tuple[Attempt, ...] = ()
    """Where the run was a search. The other figures are of the rate that held, or of the last."""

    warm_up: WarmUp | None = None
    busiest_thread_percent: dict[str, float] = msgspec.field(default_factory=dict)
    """By process, of one core."""

    compiling_percent: float = 0.0
    """Of one core, in the compiler threads of every JVM. It is low once they are warm."""

    @property
    def rate(self) -> float:
        return self.messages / self.seconds

    @property
    def broker_bytes(self) -> int:
        return sum(process.memory_bytes for process in self.usage.brokers)

    @property
    def held_rate(self) -> float:
        """What a search found, or 0."""
        held = [each.rate for each in self.attempts if self.held and not each.shortfall]
        return held[-1] if held else 0.0

    @property
    def broker_cpu_percent(self) -> float:
        return sum(process.cpu_percent for process in self.usage.brokers)

    @property
    def broker_microseconds(self) -> float:
        return self.microseconds(self.broker_cpu_percent)

    @property
    def client_microseconds(self) -> float:
        return self.microseconds(sum(process.cpu_percent for process in self.usage.clients))

    def cpu_microseconds(self, role: str) -> float:
        """In the processes that have `role` in their name."""
        processes = *self.usage.brokers, *self.usage.clients
        return self.microseconds(sum(each.cpu_percent for each in processes if role in each.name))

    def thread_microseconds(self, role: str) -> float:
        """In the busiest thread of those processes."""
        threads = (cpu for name, cpu in self.busiest_thread_percent.items() if role in name)
        return self.microseconds(max(threads, default=0.0))

    def microseconds(self, cpu_percent: float) -> float:
        """That share of a core, for each message."""
        return cpu_percent * 1e4 / self.rate if self.messages else 0.0


class Run(Struct, frozen=True):
    cell: Cell
    """As it was run, with its rate and duration."""

    round: int
    began: datetime
    outcome: Measurement | str
    """The figures, or why there are none."""

    sitting: int = 0
    """Its place in `Results.sittings`."""


class FeatureRun(Struct, frozen=True):
    began: datetime
    outcome: tuple[Cost, ...] | str
    """The figures, or why there are none."""

    sitting: int = 0


class Figure(Struct, frozen=True):
    """One quantity over the runs of a cell."""

    median: float
    lowest: float
    highest: float


class Results(Struct):
    sittings: list[Machine]
    """The machine and its software, each time that runs were added. The last is today's."""

    peer_settings: dict[str, str] = msgspec.field(default_factory=dict)
    runs: list[Run] = msgspec.field(default_factory=list)
    features: dict[str, FeatureRun] = msgspec.field(default_factory=dict)
    version: int = VERSION

    @property
    def sitting(self) -> int:
        """The one to which new runs belong."""
        return len(self.sittings) - 1

    def runs_of(self, cell: str) -> list[Run]:
        return [run for run in self.runs if run.cell.name == cell]

    def measurements(self, cell: str) -> list[Measurement]:
        return [run.outcome for run in self.runs_of(cell) if isinstance(run.outcome, Measurement)]

    def figure(self, cell: str, read: Callable[[Measurement], float | None]) -> Figure | None:
        values = [value for each in self.measurements(cell) if (value := read(each)) is not None]
        return Figure(statistics.median(values), min(values), max(values)) if values else None

    def rate(self, cell: str) -> Figure | None:
        return self.figure(cell, lambda each: each.rate or None)

    def median(self, cell: str, read: Callable[[Measurement], float | None]) -> float | None:
        return figure.median if (figure := self.figure(cell, read)) else None

    def held(self, cell: str) -> bool:
        """Whether most of its runs kept to their schedule."""
        return 2 * sum(bool(each.held) for each in self.measurements(cell)) > len(
            self.runs_of(cell)
        )

    def add(self, run: Run) -> None:
        """It takes the place of an earlier run of the same cell and round."""
        self.runs = [r for r in self.runs if (r.cell.name, r.round) != (run.cell.name, run.round)]
        self.runs.append(run)

    def failures(self) -> Iterator[tuple[str, int, str, int]]:
        """The name, round, reason and sitting of each run that gave no figure."""
        for run in self.runs:
            if isinstance(run.outcome, str):
                yield run.cell.name, run.round, run.outcome, run.sitting
        for name, feature in self.features.items():
            if isinstance(feature.outcome, str):
                yield name, 1, feature.outcome, feature.sitting

    def save(self, file: Path) -> None:
        """One run a line, and the old file stays whole until the new one is."""
        draft = file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(self).replace(b'{"cell":', b'\n{"cell":') + b"\n")
        draft.replace(file)


class _Versioned(Struct):
    version: int


def load(file: Path) -> Results:
    try:
        text = file.read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise Failed(f"{file} has version {version}, not {VERSION}. Run the report again.")
        return msgspec.json.decode(text, type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise Failed(f"Cannot read results from {file}: {error}. Run the report first.") from None
