"""Simulated time, and processes that can be paused and killed."""

import heapq
import itertools
import math

_WALL_START_SECONDS = 1_800_000_000
_MAX_EVENTS = 2_000_000  # A run takes some 10,000; more than this is a loop that never rests.


class Violation(Exception):
    """The cluster broke a promise."""


class Clock:
    """Jumps from each event to the next. Events at the same time keep their order."""

    def __init__(self, trace=None):
        self.now = 0.0
        self.events = 0
        self.trace = trace
        self._heap = []
        self._order = itertools.count()

    def monotonic(self):
        return self.now

    def time(self):
        return _WALL_START_SECONDS + self.now

    def at(self, when, action, *arguments):
        heapq.heappush(self._heap, (when, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._heap, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds):
        heap, end = self._heap, self.now + seconds
        while heap and heap[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(heap)
            action(*arguments)
            self.events += 1
            if self.events > _MAX_EVENTS:
                raise Violation(f"the cluster never rests: it keeps running {action}")
        self.now = end

    def note(self, who, text, *arguments):
        """Add a line to the trace, formatted only if there is one."""
        if self.trace:
            self.trace(f"{self.now:8.4f}  {who!s:<14} {text % arguments}")


class Process:
    """Handles one event at a time. While it is paused they pile up, and then share one turn."""

    def __init__(self, clock, name):
        self.clock = clock
        self.name = name
        self.alive = True
        self.paused_at = None
        self._backlog = []
        self._alarm = math.inf

    def __str__(self):
        return self.name

    def end_turn(self):
        """Carry out what the events of a turn called for."""

    def between_events(self):
        """Within a turn that handles several."""

    def call(self, handler, *arguments):
        if not self.alive:
            return
        if self.paused_at is not None:
            self._backlog.append((handler, arguments))
            return
        handler(*arguments)
        if self.alive:
            self.end_turn()

    def after(self, seconds, handler, *arguments):
        self.clock.after(seconds, self.call, handler, *arguments)

    def wake_by(self, when):
        """Have a turn at that time at the latest."""
        if when < self._alarm:
            self._alarm = max(when, self.clock.now + 1e-6)
            self.clock.at(self._alarm, self._ring, self._alarm)

    def pause(self):
        if self.paused_at is None:
            self.paused_at = self.clock.now

    def resume(self):
        if self.paused_at is not None:
            self.paused_at = None
            self.call(self._catch_up)

    def kill(self):
        self.alive = False

    def _catch_up(self):
        backlog, self._backlog = self._backlog, []
        for handler, arguments in backlog:
            if self.alive:
                handler(*arguments)
                self.between_events()

    def _ring(self, alarm):
        if alarm == self._alarm:
            self.call(self._clear_alarm)

    def _clear_alarm(self):
        self._alarm = math.inf
