"""What became of a batch, as its deliveries see it; and the failures that nobody has seen."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mq.client.consumer import pending_sends
from mq.protocol.errors import DeliveryError, Error

log = logging.getLogger("mq")

_MAX_TRACKED_BATCHES = 4096

_in_callback = ContextVar("in_callback", default=False)


@dataclass(frozen=True, slots=True)
class Receipt:
    """Where a record was written."""

    topic: str
    partition: int
    offset: int | None
    """`None` with `acks=0`."""

    timestamp: int


WaitForResult = Callable[["BatchResult", float | None], object]
"""Blocks until an outcome is done, or raises after the timeout."""


class BatchResult:
    """It refers to no record data, so deliveries can be held for as long as one likes."""

    __slots__ = (
        *("base_offset", "callbacks", "done", "error", "open_shares", "partition", "places"),
        *("count", "read_by", "seen", "topic", "wait", "whole"),
    )

    def __init__(self, topic: str, wait: WaitForResult, partition: int) -> None:
        self.topic = topic
        self.partition = partition
        self.wait = wait
        self.done = False
        self.base_offset: int | None = None
        self.error: Error | None = None
        self.seen: set[int] = set()
        """The records, by their index in the batch, whose error the user has been given."""

        self.count = 0
        """Its records, once it has failed."""

        self.read_by: object = False
        self.callbacks: list[tuple[Callable[[Any], object], object]] = []
        self.places: list[tuple[BatchResult, int]] | None = None
        """If the batch was split when its topic grew: each record's new outcome and index there.
        This one is then done once they all are, and has the first of their errors."""

        self.open_shares = 0
        self.whole: BatchResult | None = None
        """Until it is done, the outcome of the batch that this one was split from."""

    def split(self, shares: Sequence[tuple[int, Sequence[int]]]) -> list["BatchResult"]:
        """An outcome for each partition, given with the indexes of the records that go there."""
        outcomes = [BatchResult(self.topic, self.wait, number) for number, _ in shares]
        places: dict[int, tuple[BatchResult, int]] = {}
        for outcome, (_, indexes) in zip(outcomes, shares, strict=True):
            # With acks=0 its deliveries may have been told already.
            outcome.done, outcome.whole = self.done, None if self.done else self
            places.update((old, (outcome, new)) for new, old in enumerate(indexes))
        if not self.done:
            self.places, self.open_shares = [places[n] for n in range(len(places))], len(outcomes)
        return outcomes

    def successors(self) -> Collection["BatchResult"]:
        return {outcome for outcome, _ in self.places} if self.places else ()

    def finish(self) -> list["BatchResult"]:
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
        if len(self.seen) >= self.count and not _in_callback.get():
            self.read_by = pending_sends.reader()
            pending_sends.note_error_seen(self)
        return copy_error(self.error, self.error.maybe_written)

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
        self._call(*entry)

    def run_callback(self) -> None:
        """Run the first that is left."""
        try:
            entry = self.callbacks.pop(0)
        except IndexError:
            return
        self._call(*entry)

    def _call(self, callback: Callable[[Any], object], delivery: object) -> None:
        token = _in_callback.set(True) if self.error else None
        try:
            callback(delivery)
        except Exception:
            log.exception("A delivery's callback raised.")
        finally:
            if token:
                _in_callback.reset(token)


def copy_error(error: Error, maybe_written: bool) -> Error:
    """A new error like this one, with no traceback to keep memory alive."""
    return type(error)(str(error), maybe_written=maybe_written)


_Counts = Counter[tuple[type[Error], str, bool]]
"""Failed sends by the kind of error, its message, and `maybe_written`."""


class UnseenFailures:
    """The session adds to them, and any thread may take them."""

    def __init__(self) -> None:
        self._recent: deque[BatchResult] = deque()
        self._older: _Counts = Counter()

    def add(self, outcome: BatchResult, count: int) -> None:
        outcome.count = count
        self._recent.append(outcome)
        if len(self._recent) > _MAX_TRACKED_BATCHES:
            with suppress(IndexError):
                self._older.update(_unseen([self._recent.popleft()]))

    def take_over(self, other: "UnseenFailures") -> None:
        """From a producer that has ended."""
        recent, older = other._take()
        self._older.update(older)
        for outcome in recent:
            if len(outcome.seen) < outcome.count:
                outcome.wait = lambda *_: None  # It would keep the whole producer alive.
                self.add(outcome, outcome.count)

    def summary(self) -> DeliveryError | None:
        return _summary(self._older + _unseen(list(self._recent)))

    def raise_any(self) -> None:
        """Raise them, once."""
        if not (self._recent or self._older):
            return
        recent, older = self._take()
        for outcome in recent:
            if len(outcome.seen) < outcome.count:
                pending_sends.note_error_seen(outcome)
        if error := _summary(older + _unseen(recent)):
            raise error

    def dismiss(self) -> None:
        """The caller gets another error that stands for them."""
        for outcome in self._take()[0]:
            pending_sends.note_error_seen(outcome, for_anybody=True)

    def clear(self) -> None:
        self._take()

    def _take(self) -> tuple[list[BatchResult], _Counts]:
        recent, older = [], _Counts()
        with suppress(IndexError):
            while True:
                recent.append(self._recent.popleft())
        with suppress(KeyError):
            while True:
                kind, count = self._older.popitem()
                older[kind] += count
        return recent, older


def _unseen(outcomes: list[BatchResult]) -> _Counts:
    counts: _Counts = Counter()
    for outcome in outcomes:
        error = outcome.error
        assert error is not None
        counts[type(error), str(error), error.maybe_written] += outcome.count - len(outcome.seen)
    return counts


def _summary(counts: _Counts) -> DeliveryError | None:
    failures: list[Error] = []
    for (kind, message, maybe_written), count in counts.items():
        failures += [kind(message, maybe_written=maybe_written)] * count
    if not failures:
        return None
    sends = "1 send" if len(failures) == 1 else f"{len(failures):,} sends"
    return DeliveryError(f"{sends} failed. {failures[0]}", failures)
