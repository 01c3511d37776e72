"""The order of the runs, their warm-ups, and how long they should take."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from perf.cell import BrokerSpec, Cell, Driver, Scenario, System

_FULL_WARM_UP_FROM_SECONDS = 10.0
"""A shorter run, which is only a trial, has its warm-up cut in proportion."""

WARM_UP_SECONDS = {
    Driver.JAVA: 12.0,
    Driver.JAVA_TOOL: 8.0,
    Driver.JNATS: 4.0,
    Driver.CONFLUENT: 2.0,
    Driver.WAITING: 0.5,
    Driver.LIGHT_KAFKA: 1.0,
    Driver.LIGHT_NATIVE: 1.0,
    Driver.ONE_BY_ONE: 1.0,
}
"""The bench has none: it connects, and is then timed from cold."""

COLD_KAFKA_SECONDS = {1: 20.0, 3: 50.0}
"""More warm-up in a Kafka cluster's first run, by its number of nodes."""

_KAFKA_START_SECONDS = {1: 5.0, 3: 15.0}
_OVERHEAD_SECONDS = {System.MQ: 4.0, System.BARE: 2.0, System.NATS: 3.0, System.KAFKA: 5.0}
_FILL_BYTES_PER_SECOND = 500e6


class Step(Struct, frozen=True):
    cell: Cell
    round: int

    @property
    def shares_broker(self) -> bool:
        """One Kafka cluster serves many runs, and so stays warm. The others start afresh."""
        cell = self.cell
        return cell.broker.system is System.KAFKA and cell.driver is not Driver.NONE

    def warm_up_seconds(self, cold: bool) -> float:
        seconds = WARM_UP_SECONDS.get(self.cell.driver, 0.0)
        if cold and self.shares_broker:
            seconds += COLD_KAFKA_SECONDS[self.cell.broker.nodes]
        return seconds * min(1.0, self.cell.load.duration_seconds / _FULL_WARM_UP_FROM_SECONDS)

    def expected_seconds(self, cold: bool) -> float:
        cell = self.cell
        seconds = _OVERHEAD_SECONDS[cell.broker.system] + self.warm_up_seconds(cold)
        if cold and self.shares_broker:
            seconds += _KAFKA_START_SECONDS[cell.broker.nodes]
        if cell.driver in (Driver.RESTART, Driver.REPLAY) or cell.reads_backlog:
            seconds += cell.load.keep_bytes / _FILL_BYTES_PER_SECOND
        timed = cell.driver not in (Driver.RESTART, Driver.NONE)
        return seconds + (cell.load.duration_seconds if timed else 0.0)


def steps_of(scenario: Scenario) -> Iterator[Step]:
    """Every second round runs backwards."""
    for number in range(scenario.rounds):
        for cell in reversed(scenario.cells) if number % 2 else scenario.cells:
            load = replace(cell.load, duration_seconds=scenario.seconds)
            yield Step(replace(cell, load=load), number + 1)


def expected_seconds(steps: Iterable[Step]) -> Iterator[float]:
    """For each step, when they are taken in this order."""
    warm: set[BrokerSpec] = set()
    for step in steps:
        yield step.expected_seconds(cold=step.cell.broker not in warm)
        if step.shares_broker:
            warm.add(step.cell.broker)
