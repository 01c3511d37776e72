"""The order of the runs, and how long they should take."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from perf import requirement
from perf.cell import Cell, Driver, Scenario, System

_OVERHEAD_SECONDS = 3.0
_FILL_SECONDS = 3.5


class Step(Struct, frozen=True):
    cell: Cell
    round: int

    def expected_seconds(self, is_cold: bool) -> float:
        cell, seconds = self.cell, self.cell.load.duration_seconds
        if cell.driver is Driver.SEARCH:
            seconds = requirement.expected_seconds(seconds)
        elif cell.driver in (Driver.REPLAY, Driver.JAVA_CONSUMER):
            seconds += _FILL_SECONDS
        return seconds + _OVERHEAD_SECONDS + is_cold * cell.warm_up_seconds


def steps_of(scenario: Scenario) -> Iterator[Step]:
    """Every second round runs backwards."""
    for number in range(scenario.rounds):
        for cell in reversed(scenario.cells) if number % 2 else scenario.cells:
            load = replace(cell.load, duration_seconds=scenario.seconds)
            yield Step(replace(cell, load=load), number + 1)


def jvm_work(cell: Cell) -> set[tuple[str, str]]:
    """Each JVM of a cell, with the work for which it must be warm."""
    jvms = {"broker": cell.system is System.KAFKA, "client": cell.driver.is_java}
    return {(jvm, cell.work) for jvm, is_used in jvms.items() if is_used}


def expected_seconds(steps: Iterable[Step]) -> Iterator[float]:
    """For each step, when they are taken in this order and every warm-up takes its longest."""
    warm: set[tuple[str, str]] = set()
    for step in steps:
        yield step.expected_seconds(is_cold=not jvm_work(step.cell) <= warm)
        warm |= jvm_work(step.cell)
