"""What became of a batch, as its deliveries see it; and the failures that nobody has seen."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mq.protocol.errors import DeliveryError, Error

log = logging.getLogger("mq")

_MAX_TRACKED_BATCHES = 4096


@dataclass(frozen=True, slots=True)
class Receipt:
    """Where a record was written."""

    topic: str
    partition: int
    offset: int | None
    """`None` with `acks=0`."""

    timestamp: int


Wait = Callable[["Outcome", float | None], object]
"""Blocks until an outcome is done, or raises after the timeout."""


class Outcome:
    """It refers to no record data, so deliveries can be held for as long as one likes."""

    __slots__ = (
        *("base_offset", "callbacks", "done", "error", "open_shares", "partition", "places"),
        *("seen", "topic", "wait", "whole"),
    )

    def __init__(self, topic: str, wait: Wait, partition: int) -> None:
        self.topic = topic
        self.partition = partition
        self.wait = wait
        self.done = False
        self.base_offset: int | None = None
        self.error: Error | None = None
        self.seen: set[int] = set()
        """The records, by their index in the batch, whose error the user has been given."""

        self.callbacks: list[tuple[Callable[[Any], object], object]] = []
        self.places: list[tuple[Outcome, int]] | None = None
        """If the batch was split when its topic grew: each record's new outcome and index there.
        This one is then done once they all are, and has the first of their errors."""

        self.open_shares = 0
        self.whole: Outcome | None = None
        """Until it is done, the outcome of the batch that this one was split from."""

    def split(self, shares: Sequence[tuple[int, Sequence[int]]]) -> list["Outcome"]:
        """An outcome for each partition, given with the indexes of the records that go there."""
        outcomes = [Outcome(self.topic, self.wait, number) for number, _ in shares]
        places: dict[int, tuple[Outcome, int]] = {}
        for outcome, (_, indexes) in zip(outcomes, shares, strict=True):
            # With acks=0 its deliveries may have been told already.
            outcome.done, outcome.whole = self.done, None if self.done else self
            places.update((old, (outcome, new)) for new, old in enumerate(indexes))
        if not self.done:
            self.places, self.open_shares = [places[n] for n in range(len(places))], len(outcomes)
        return outcomes

    def finish(self) -> list["Outcome"]:
        """Mark it as done. Returns it, and those of which it was the last open share."""
        self.done = True
        whole, self.whole = self.whole, None
        if whole is None:
            return [self]
        whole.error = whole.error or self.error
        whole.open_shares -= 1
        return [self] if whole.open_shares else [self, *whole.finish()]

    def receipt(self, index: int, timestamp: int) -> Receipt:
        if self.places:
            outcome, index = self.places[index]
            return outcome.receipt(index, timestamp)
        offset = None if self.base_offset is None else self.base_offset + index
        return Receipt(self.topic, self.partition, offset, timestamp)

    def show_error(self, first: int, count: int) -> Error | None:
        if self.error is None:
            return None
        if self.places:
            errors = [outcome.show_error(n, 1) for outcome, n in self.places[first : first + count]]
            return next(filter(None, errors), None)
        self.seen.update(range(first, first + count))
        return restate(self.error, self.error.maybe_written)

    def add_callback(self, callback: Callable[[Any], object], delivery: object) -> None:
        # No lock: whoever removes an entry runs it, and `done` is set before the list is read.
        entry = callback, delivery
        if not self.done:
            self.callbacks.append(entry)
            if not self.done:
                return
            try:
                self.callbacks.remove(entry)
            except ValueError:
                return
        _call(*entry)

    def run_callbacks(self) -> None:
        while True:
            try:
                entry = self.callbacks.pop(0)
            except IndexError:
                return
            _call(*entry)


def _call(callback: Callable[[Any], object], delivery: object) -> None:
    try:
        callback(delivery)
    except Exception:
        log.exception("A delivery's callback raised.")


def restate(error: Error, maybe_written: bool) -> Error:
    """A new error like this one, with no traceback to keep memory alive."""
    return type(error)(str(error), maybe_written=maybe_written)


class UnseenFailures:
    def __init__(self) -> None:
        self._recent: deque[tuple[Outcome, int]] = deque()
        self._older: Counter[tuple[type[Error], str, bool]] = Counter()

    def add(self, outcome: Outcome, count: int) -> None:
        self._recent.append((outcome, count))
        if len(self._recent) > _MAX_TRACKED_BATCHES:
            self._count_oldest()

    def raise_any(self) -> None:
        """Raise them, once."""
        while self._recent:
            self._count_oldest()
        counts, self._older = self._older, Counter()
        failures: list[Error] = []
        for (kind, message, maybe_written), count in counts.items():
            failures += [kind(message, maybe_written=maybe_written)] * count
        if failures:
            sends = "1 send" if len(failures) == 1 else f"{len(failures):,} sends"
            raise DeliveryError(f"{sends} failed. {failures[0]}", failures)

    def _count_oldest(self) -> None:
        outcome, count = self._recent.popleft()
        error = outcome.error
        assert error is not None
        self._older[type(error), str(error), error.maybe_written] += count - len(outcome.seen)
