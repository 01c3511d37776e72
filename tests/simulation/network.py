"""What becomes of messages: the weather on all links, and blocks on some."""

import enum
from dataclasses import dataclass, field

from mq.replica.replication.fetcher import SILENCE_SECONDS

OUTSIDE = 0  # Where clients and the store are. Nodes count from 1.


class Traffic(enum.Flag):
    REPLICATION = enum.auto()
    REPORTS = enum.auto()  # From shards, for the coordinator.
    MEMBERSHIP = enum.auto()
    STORE = enum.auto()
    CLIENT = enum.auto()
    CONTROL = REPORTS | MEMBERSHIP
    BETWEEN_NODES = REPLICATION | CONTROL
    ALL = REPLICATION | CONTROL | STORE | CLIENT


@dataclass(frozen=True)
class Weather:
    """The share of the messages between nodes that meet each fate."""

    dropped: float = 0.0
    duplicated: float = 0.0
    delayed: float = 0.0
    longest_delay_seconds: float = 0.0


@dataclass(eq=False)
class Block:
    """Stops some traffic in one direction. What it holds arrives when it is lifted."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]
    traffic: Traffic
    holds: bool
    held: list = field(default_factory=list)


class Network:
    def __init__(self, clock, random, latency_seconds):
        self.weather = Weather()
        self.late_until = 0.0
        """Until then a message that the weather has delayed may hold up a client's connection,
        or a follower may not have noticed that a message was lost."""

        self._clock = clock
        self._random = random.random
        self._latency_seconds = latency_seconds
        self._blocks = []

    def latency(self):
        return self._latency_seconds * (0.2 + 1.6 * self._random())

    def delay(self):
        """The latency of one message, in the present weather."""
        if self._random() < self.weather.delayed:
            return self.weather.longest_delay_seconds * self._random() ** 2
        return self.latency()

    def add(self, block):
        self._blocks.append(block)

    def lift(self, block):
        if block in self._blocks:
            self._blocks.remove(block)
            for message in block.held:
                self.send(*message)

    def heal(self):
        self.weather = Weather()
        while self._blocks:
            self.lift(self._blocks[0])

    def block_on(self, source, target, traffic):
        for block in self._blocks:
            if source in block.sources and target in block.targets and traffic in block.traffic:
                return block
        return None

    def send(self, source, target, traffic, deliver, *arguments):
        """Call `deliver` later, any number of times, in no promised order."""
        if self._blocks and (block := self.block_on(source, target, traffic)):
            if block.holds:
                block.held.append((source, target, traffic, deliver, *arguments))
            else:
                self._lose(traffic)
            return
        weather, luck = self.weather, self._random()
        if luck >= weather.dropped:
            self._clock.after(self.delay(), deliver, *arguments)
        else:
            self._lose(traffic)
        if luck > 1 - weather.duplicated:
            self._clock.after(weather.longest_delay_seconds * self._random(), deliver, *arguments)

    def _lose(self, traffic):
        if traffic is Traffic.REPLICATION:
            self.late_until = max(self.late_until, self._clock.now + SILENCE_SECONDS)
