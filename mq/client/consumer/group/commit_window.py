"""How many records to let go for one commit, where each must be preceded by a commit."""

_MOST_RECORDS = 1024
_TARGET_SECONDS = 0.05
"""Some 25 commits' worth of time, so committing costs a slow handler a few percent."""


class CommitWindow:
    def __init__(self, singles: int = 1) -> None:
        """The first `singles` windows hold one record each."""
        self.size = 1
        self._singles = singles
        self._opened: tuple[float, int] | None = None
        self._records, self._seconds = 0, 0.0

    def open(self, now: float, size: int) -> None:
        self._opened = now, size

    def close(self, now: float) -> None:
        """What was opened has been handled. Small parts add up until they fill a window."""
        if self._opened is None:
            return
        (opened_at, size), self._opened = self._opened, None
        self._singles = max(self._singles - 1, 0)
        self._records += size
        self._seconds += now - opened_at
        if self._seconds > 2 * _TARGET_SECONDS:
            self.size = max(min(int(self._records * _TARGET_SECONDS / self._seconds), self.size), 1)
        elif self._records < self.size:
            return
        elif self._seconds < _TARGET_SECONDS and not self._singles:
            self.size = min(2 * self.size, _MOST_RECORDS)
        self._records, self._seconds = 0, 0.0
