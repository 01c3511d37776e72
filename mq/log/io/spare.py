"""A file that holds disk space for the few writes that lead out of a full disk."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from mq.log.errors import is_out_of_space
from mq.log.io.disk import Disk

T = TypeVar("T")

_SLICES = 16


class SpareFile:
    """It is given up a slice at a time, at the moment of need: whatever filled the disk may still
    be writing, and would take the rest. Its calls block. Threads and processes may share it."""

    def __init__(self, disk: Disk, path: Path, size_bytes: int) -> None:
        self._disk = disk
        self._path = path
        self._size_bytes = size_bytes

    def renew(self) -> None:
        """Make it whole, if there is ample room. Nothing depends on that succeeding."""
        with suppress(OSError):
            if 0 < 4 * self._size_bytes < self._disk.free_bytes(self._path.parent):
                with closing(self._disk.open(self._path, create=True)) as file:
                    if (size := file.size()) < self._size_bytes:
                        file.write(bytes(self._size_bytes - size), size)
                        file.sync()

    def give_slice(self) -> bool:
        """False if nothing is left."""
        with suppress(OSError), closing(self._disk.open(self._path)) as file:
            if size := file.size():
                file.truncate(max(size - self._size_bytes // _SLICES, 0))
                return True
        return False

    def give_all(self) -> None:
        with suppress(FileNotFoundError):
            self._disk.remove(self._path)

    def spend_on(self, job: Callable[[], T]) -> T:
        """Run a job that is safe to repeat, with as many slices as it takes."""
        while True:
            try:
                return job()
            except OSError as error:
                if not (is_out_of_space(error) and self.give_slice()):
                    raise
