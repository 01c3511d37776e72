"""How old a stored time is, even if the wall clock has been set since.

Logs store wall-clock times, since those outlast a restart. While a shard runs, the monotonic clock
shows each step of the wall clock, and the time that a step skipped makes nothing older. A reading
that the clock has shown twice counts as the later of the two.
"""

from typing import NamedTuple

LEAST_STEP_MS = 1000
"""A smaller difference between the two clocks is drift, and not a step."""

_MAX_STEPS = 32


class ClockStep(NamedTuple):
    before_ms: int
    after_ms: int


class Now(NamedTuple):
    """The wall clock's reading, and the steps that led to it."""

    ms: int
    steps: tuple[ClockStep, ...] = ()

    def age_ms(self, stored_ms: int) -> int:
        """Never more than the time that has really passed."""
        age_ms, end_ms = 0, self.ms
        for before_ms, after_ms in reversed(self.steps):
            if stored_ms >= after_ms:
                break
            age_ms, end_ms = age_ms + end_ms - after_ms, before_ms
        return age_ms + max(end_ms - stored_ms, 0)

    def due_ms(self, stored_ms: int, age_ms: int) -> int:
        """The reading at which it reaches that age, at the earliest."""
        return self.ms + age_ms - self.age_ms(stored_ms)

    def reading_ms(self, age_ms: int) -> int:
        """What the clock showed so long ago."""
        return self._lowest_readings(age_ms)[-1]

    def cutoff_ms(self, age_ms: int) -> int:
        """Every stored time up to this one has reached that age."""
        return min(self._lowest_readings(age_ms))

    def _lowest_readings(self, age_ms: int) -> list[int]:
        """One just below each span between steps, going back, and last the one at that age."""
        readings, end_ms = [], self.ms
        for before_ms, after_ms in reversed(self.steps):
            if end_ms - age_ms >= after_ms:
                break
            readings.append(after_ms - 1)
            age_ms, end_ms = age_ms - (end_ms - after_ms), before_ms
        return [*readings, end_ms - age_ms]


class WallClock:
    """The steps that `Storage.observe_clock` has seen on the loop. Any thread may call `at`."""

    def __init__(self) -> None:
        self._steps: tuple[ClockStep, ...] = ()

    def add_step(self, before_ms: int, after_ms: int) -> None:
        self._steps += (ClockStep(before_ms, after_ms),)
        if len(self._steps) > _MAX_STEPS:  # Joining two only makes what came before them younger.
            first, second, *rest = self._steps
            self._steps = (ClockStep(min(first), second.after_ms), *rest)

    def at(self, now_ms: int) -> Now:
        return Now(now_ms, self._steps)
