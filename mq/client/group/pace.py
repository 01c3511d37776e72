"""How many records to let go for one commit, where each must be preceded by a commit."""

_MOST_RECORDS = 1024
_BRISK_SECONDS = 0.05
"""Some 25 commits' worth of time, so committing costs a slow handler a few percent."""


class Pace:
    def __init__(self, singles: int = 1) -> None:
        """The first `singles` windows hold one record each."""
        self.size = 1
        self._singles = singles
        self._opened: tuple[float, int] | None = None

    def open(self, now: float, size: int) -> None:
        self._opened = now, size

    def close(self, now: float) -> None:
        """The window that was opened has been handled."""
        if self._opened is None:
            return
        (opened_at, size), self._opened = self._opened, None
        self._singles = max(self._singles - 1, 0)
        if now - opened_at > 2 * _BRISK_SECONDS:
            self.size = max(int(size * _BRISK_SECONDS / (now - opened_at)), 1)
        elif now - opened_at < _BRISK_SECONDS and size >= self.size and not self._singles:
            self.size = min(2 * self.size, _MOST_RECORDS)
