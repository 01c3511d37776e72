"""A stopped node's files, for reading: as they are, or as its next start will make them."""

import os
from contextlib import suppress
from pathlib import Path

from mq.log.io.disk import File, LocalDisk, LocalFile
from mq.log.journal.replay import replay_journals

_Writes = list[tuple[int, bytes]]


class ReadOnlyDisk(LocalDisk):
    """It needs no right to write, so it reads a disk that is mounted read-only too."""

    def open(self, path: Path, *, create: bool = False) -> File:
        assert not create
        return LocalFile(os.open(path, os.O_RDONLY))


class ReplayedDisk(LocalDisk):
    """Shows the logs under `root` with what the journals hold of them, and changes nothing: the
    writes of the replay stay in memory, and are laid over what is read."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._writes: dict[Path, dict[str, _Writes]] = {}
        """By folder and name, for each file that the replay has opened."""

        self._is_replaying = True
        with suppress(FileNotFoundError):  # A node that runs removes files.
            replay_journals(self, root)
        self._is_replaying = False

    def open(self, path: Path, *, create: bool = False) -> File:
        is_made = (create or self._was_opened(path)) and not path.exists()
        descriptor = os.open(os.devnull if is_made else path, os.O_RDONLY)
        if not (self._is_replaying or self._was_opened(path)):
            return LocalFile(descriptor)
        files = self._writes.setdefault(path.parent.resolve(), {})
        return _OverlaidFile(descriptor, files.setdefault(path.name, []))

    def exists(self, path: Path) -> bool:
        return path.exists() or self._was_opened(path)

    def names(self, folder: Path) -> list[str]:
        return sorted({*os.listdir(folder), *self._writes.get(folder.resolve(), ())})

    def rename(self, source: Path, target: Path) -> None:
        pass

    def remove(self, path: Path) -> None:
        pass

    def sync_folder(self, path: Path) -> None:
        pass

    def _was_opened(self, path: Path) -> bool:
        return path.name in self._writes.get(path.parent.resolve(), ())


class _OverlaidFile(LocalFile):
    def __init__(self, descriptor: int, writes: _Writes) -> None:
        super().__init__(descriptor)
        self._writes = writes

    def size(self) -> int:
        return max([super().size(), *(at + len(data) for at, data in self._writes)])

    def read_into(self, buffer: memoryview, position: int) -> int:
        size = max(min(len(buffer), self.size() - position), 0)
        stored = super().read_into(buffer[:size], position)
        buffer[stored:size] = bytes(size - stored)
        for at, data in self._writes:
            start, end = max(at, position), min(at + len(data), position + size)
            if start < end:
                buffer[start - position : end - position] = data[start - at : end - at]
        return size

    def write(self, data: bytes | memoryview, position: int) -> None:
        self._writes.append((position, bytes(data)))

    def truncate(self, size: int) -> None:
        pass

    def sync(self) -> None:
        pass
