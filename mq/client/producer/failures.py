"""The failed sends whose errors the user has not read. `flush`, `close` or the exit raise them."""

from collections import Counter, deque
from contextlib import suppress

from mq.client.consumer import pending_sends
from mq.client.producer.delivery import BatchResult
from mq.protocol.errors import DeliveryError, Error

_MAX_TRACKED_BATCHES = 4096


def copy_error(error: Error, maybe_written: bool) -> Error:
    """A new error like this one, with no traceback to keep memory alive."""
    return type(error)(str(error), maybe_written=maybe_written)


_Counts = Counter[tuple[type[Error], str, bool]]
"""Failed sends by the kind of error, its message, and `maybe_written`."""


class UnseenFailures:
    """The session's turns fill it, and any thread may drain it. It takes no lock.

    It keeps the latest results, since their deliveries may still be read, and counts the rest.
    """

    def __init__(self) -> None:
        self._recent: deque[BatchResult] = deque()
        self._older: _Counts = Counter()

    def add(self, result: BatchResult, count: int) -> None:
        result.count = count
        self._recent.append(result)
        if len(self._recent) > _MAX_TRACKED_BATCHES:
            with suppress(IndexError):
                self._older.update(_unseen([self._recent.popleft()]))

    def take_over(self, other: "UnseenFailures") -> None:
        """Move in the failures of a producer that has ended."""
        recent, older = other._take()
        self._older.update(older)
        for result in recent:
            if len(result.seen) < result.count:
                result.wait = lambda *_: None  # It would keep the whole producer alive.
                self.add(result, result.count)

    def summary(self) -> DeliveryError | None:
        return _summary(self._older + _unseen(list(self._recent)))

    def raise_any(self) -> None:
        """Raise them, once."""
        if not (self._recent or self._older):
            return
        recent, older = self._take()
        for result in recent:
            if len(result.seen) < result.count:
                pending_sends.note_error_seen(result)
        if error := _summary(older + _unseen(recent)):
            raise error

    def dismiss(self) -> None:
        """Drop them, because the caller gets another error that stands for them."""
        for result in self._take()[0]:
            pending_sends.note_error_seen(result, for_anybody=True)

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


def _unseen(results: list[BatchResult]) -> _Counts:
    counts: _Counts = Counter()
    for result in results:
        error = result.error
        assert error is not None
        counts[type(error), str(error), error.maybe_written] += result.count - len(result.seen)
    return counts


def _summary(counts: _Counts) -> DeliveryError | None:
    failures: list[Error] = []
    for (kind, message, maybe_written), count in counts.items():
        failures += [kind(message, maybe_written=maybe_written)] * count
    if not failures:
        return None
    sends = "1 send" if len(failures) == 1 else f"{len(failures):,} sends"
    return DeliveryError(f"{sends} failed. {failures[0]}", failures)
