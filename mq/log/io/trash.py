"""Deletion in two parts: a quick rename, and then erasing in steps that stall no writer."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from mq.log.errors import is_out_of_files
from mq.log.io.disk import Disk
from mq.log.io.threads import IoPool, IoThreads, JobResult

_SUFFIX = ".trash"

_MIN_STEP_BYTES = 4 << 20
_MAX_STEP_BYTES = 128 << 20
_STEPS_PER_ROUND = 64
"""Freeing blocks holds up the file system's other writers, so steps are small. But each also
queues behind them, and at 4 MiB erasing fell behind a full load: so they grow with the backlog."""

_STEPS_PER_JOB = 8
_logger = logging.getLogger(__name__)


class Trash:
    """The `*.trash` names in the root. Any shard may erase any of them.

    I/O threads fill it with `throw`. The loop calls `empty`, and the erase thread drains it.
    """

    def __init__(self, disk: Disk, threads: IoThreads, root: Path) -> None:
        self._disk = disk
        self._threads = threads
        self._root = root
        self._has_new = True
        self._steps: Iterator[None] | None = None
        self._stopped = False

    def throw(self, path: Path) -> None:
        """Move a file or folder here, if it exists. Its name is free at once."""
        if not self._disk.exists(path):
            return
        name = ".".join(path.relative_to(self._root).parts)
        targets = (self._root / f"{name}.{number}{_SUFFIX}" for number in itertools.count())
        self._disk.rename(path, next(free for free in targets if not self._disk.exists(free)))
        self._has_new = True

    def empty(self) -> None:
        """Start erasing whatever was thrown since the last call."""
        if self._has_new and self._steps is None and not self._stopped:
            self._has_new = False
            self._steps = self._erase_all()
            self._threads.submit(self._take_steps, self._stepped, IoPool.ERASE)

    def stop(self) -> None:
        """Leave the rest for the next start."""
        self._stopped = True

    def _take_steps(self) -> bool:
        assert self._steps is not None
        return len(list(itertools.islice(self._steps, _STEPS_PER_JOB))) == _STEPS_PER_JOB

    def _stepped(self, finished: JobResult[bool]) -> None:
        try:
            if finished.result() and not self._stopped:
                self._threads.submit(self._take_steps, self._stepped, IoPool.ERASE)
                return
        except OSError as error:
            if is_out_of_files(error):
                self._has_new, self._steps = True, None  # The next tick begins again.
                return
            _logger.warning("Cannot erase the deleted files in %s: %s", self._root, error)
        self._steps = None
        self.empty()

    def _erase_all(self) -> Iterator[None]:
        names = [name for name in self._disk.names(self._root) if name.endswith(_SUFFIX)]
        if names:  # A crash must not bring a half-erased folder back under its old name.
            self._disk.sync_folder(self._root)
        found = [item for name in names for item in self._find(self._root / name)]
        step_bytes = sum(size for _, size in found) // _STEPS_PER_ROUND
        step_bytes = min(max(step_bytes, _MIN_STEP_BYTES), _MAX_STEP_BYTES)
        # A cut inside a page, even a huge one, zeroes the rest of it, which a socket may still
        # hold after `sendfile`. Whole pages keep their bytes for as long as it does.
        step_bytes -= step_bytes % _MIN_STEP_BYTES
        for path, size in found:
            with suppress(FileNotFoundError):  # Another shard got there first.
                for smaller in reversed(range(0, size, step_bytes)):
                    with closing(self._disk.open(path)) as file:
                        if file.is_shared():  # Its last close frees it, all at once.
                            break
                        file.truncate(min(smaller, file.size()))
                    yield
                self._disk.remove(path)
            yield

    def _find(self, path: Path) -> Iterator[tuple[Path, int]]:
        """Paths and their sizes, each folder after what it holds."""
        with suppress(FileNotFoundError):
            if self._disk.is_folder(path):
                for name in self._disk.names(path):
                    yield from self._find(path / name)
                yield path, 0
            else:
                with closing(self._disk.open(path)) as file:
                    yield path, file.size()
