"""The one file interface, and its implementation on Linux. Failures are `OSError`s."""

import ctypes
import errno
import fcntl
import math
import os
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Protocol

from mq.log.errors import SyncFailed

_START_WRITEBACK = 2
_FINISH_WRITEBACK = 7
_KEEP_SIZE = 1
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PIPE_BYTES = 1 << 20
"""The most that Linux lets a pipe hold, by default."""

_MAX_BAD_PAGES = 64
"""A device that fails more in one read is failing altogether, and each try may take seconds."""

MAX_PIPES = 48
"""The most with which one process pins pages. Each takes a descriptor."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class File(Protocol):
    """An open file. Any thread may use it."""

    def size(self) -> int: ...

    def modified_ms(self) -> int | None:
        """A time not before its last write, if one is known."""

    def read_into(self, buffer: memoryview, position: int) -> int:
        """Fill the buffer, unless the file ends first. Return the bytes read."""

    def read_cached_into(self, buffer: memoryview, position: int) -> int:
        """Like `read_into`, but stop at the first byte that is not in memory."""

    def write(self, data: bytes | memoryview, position: int) -> None:
        """Write everything. After an error, a part may have been written."""

    def allocate(self, position: int, length: int) -> None:
        """Set disk space aside for a range, so that a later write finds it. The size stays."""

    def truncate(self, size: int) -> None:
        """It gives back any space that was allocated beyond."""

    def sync(self) -> None:
        """Make the bytes and the size durable, or raise `SyncFailed`."""

    def write_back(self, position: int, length: int, *, wait: bool) -> None:
        """Send a range to the device. This makes nothing durable."""

    def drop_cached(self, position: int, length: int) -> None: ...

    def share(self) -> int:
        """A descriptor to send to another process. The file is shared until both close it."""

    def is_shared(self) -> bool:
        """Whether it is shared through another open file, in whatever process."""

    def close(self) -> None: ...


class Disk(Protocol):
    """Any thread may use it. Names change durably only when their folder is synced."""

    def open(self, path: Path, *, create: bool = False) -> File: ...

    def create_synced(self, path: Path) -> File:
        """A new file for `IoThreads.write_synced`. Its writes are of whole, aligned blocks."""

    def exists(self, path: Path) -> bool: ...

    def is_folder(self, path: Path) -> bool: ...

    def names(self, folder: Path) -> list[str]:
        """What a folder holds, sorted."""

    def make_folder(self, path: Path) -> None:
        """Make a folder and its parents, unless they exist."""

    def rename(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None:
        """Remove a file or an empty folder."""

    def sync_folder(self, path: Path) -> None:
        """Make a folder's names durable, or raise `SyncFailed`."""

    def free_bytes(self, path: Path) -> int: ...

    def pin(self, file: File, position: int, length: int) -> ExitStack | None:
        """Bring a range into memory, and keep it there until the result is closed, if possible."""


def read_range(file: File, position: int, length: int) -> memoryview:
    """Up to `length` bytes, in a new buffer."""
    buffer = memoryview(bytearray(length))
    return buffer[: file.read_into(buffer, position)]


def fill_around_errors(
    file: File, buffer: memoryview, position: int, max_bad_pages: float = _MAX_BAD_PAGES
) -> memoryview:
    """What was read, with zeros for the pages that the device cannot read, so that a CRC tells
    which batches they cost. After too many of those it ends early."""
    try:
        return buffer[: file.read_into(buffer, position)]
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    buffer, bad_pages = buffer[: max(0, file.size() - position)], 0
    for start in range(-(position % _PAGE_BYTES), len(buffer), _PAGE_BYTES):
        page = buffer[max(start, 0) : start + _PAGE_BYTES]
        try:
            file.read_into(page, position + max(start, 0))
        except OSError:
            if (bad_pages := bad_pages + 1) > max_bad_pages:
                return buffer[:start]
            page[:] = bytes(len(page))
    return buffer


def read_around_errors(file: File, position: int, length: int) -> memoryview:
    """Up to `length` bytes, with zeros for the pages that the device cannot read."""
    buffer = memoryview(bytearray(max(0, min(length, file.size() - position))))
    return fill_around_errors(file, buffer, position, math.inf)


def file_size(disk: Disk, path: Path) -> int:
    """0 if it does not exist."""
    if not disk.exists(path):
        return 0
    with closing(disk.open(path)) as file:
        return file.size()


def read_file(disk: Disk, path: Path) -> bytes:
    with closing(disk.open(path)) as file:
        return bytes(read_range(file, 0, file.size()))


def write_file(disk: Disk, path: Path, data: bytes, position: int = 0) -> None:
    """Replace what follows `position`, and sync. A crash may leave it half done."""
    with closing(disk.open(path, create=True)) as file:
        file.write(data, position)
        file.truncate(position + len(data))
        file.sync()


def replace_file(disk: Disk, path: Path, data: bytes) -> None:
    """Replace a small file durably. A crash leaves the old bytes or the new."""
    draft = path.with_name(f"{path.name}.new")
    write_file(disk, draft, data)
    disk.rename(draft, path)
    disk.sync_folder(path.parent)


class LocalFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def modified_ms(self) -> int:
        return int(os.fstat(self._descriptor).st_mtime + 1) * 1000  # Some keep whole seconds.

    def read_into(self, buffer: memoryview, position: int) -> int:
        filled = 0
        while filled < len(buffer):
            count = os.preadv(self._descriptor, [buffer[filled:]], position + filled)
            if not count:
                break
            filled += count
        return filled

    def read_cached_into(self, buffer: memoryview, position: int) -> int:
        try:
            return os.preadv(self._descriptor, [buffer], position, os.RWF_NOWAIT)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
        # tmpfs refuses the flag, and has no device to wait for.
        return self.read_into(buffer, position)

    def write(self, data: bytes | memoryview, position: int) -> None:
        written = os.pwrite(self._descriptor, data, position)
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], position + written)

    def allocate(self, position: int, length: int) -> None:
        if _libc.fallocate(self._descriptor, _KEEP_SIZE, position, length):
            code = ctypes.get_errno()
            if code not in (errno.EOPNOTSUPP, errno.EINTR):  # A write that finds no space waits.
                raise OSError(code, os.strerror(code))

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        try:
            os.fdatasync(self._descriptor)
        except OSError as error:
            raise SyncFailed(*error.args) from None

    def write_back(self, position: int, length: int, *, wait: bool) -> None:
        flags = _FINISH_WRITEBACK if wait else _START_WRITEBACK
        if _libc.sync_file_range(self._descriptor, position, length, flags):
            code = ctypes.get_errno()
            raise SyncFailed(code, os.strerror(code))

    def drop_cached(self, position: int, length: int) -> None:
        os.posix_fadvise(self._descriptor, position, length, os.POSIX_FADV_DONTNEED)

    def share(self) -> int:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return self._descriptor

    def is_shared(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        os.close(self._descriptor)


class LocalDisk:
    def __init__(self, max_pipes: int = MAX_PIPES) -> None:
        self._pipes = threading.Semaphore(max_pipes)

    def open(self, path: Path, *, create: bool = False) -> File:
        return LocalFile(os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600))

    def create_synced(self, path: Path) -> File:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DSYNC, 0o600)
        with suppress(OSError):  # Not every file system can bypass the page cache.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return LocalFile(descriptor)

    def exists(self, path: Path) -> bool:
        return path.exists()

    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def names(self, folder: Path) -> list[str]:
        return sorted(os.listdir(folder))

    def make_folder(self, path: Path) -> None:
        path.mkdir(0o700, parents=True, exist_ok=True)

    def rename(self, source: Path, target: Path) -> None:
        source.rename(target)

    def remove(self, path: Path) -> None:
        try:
            path.unlink()
        except IsADirectoryError:
            path.rmdir()

    def sync_folder(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            raise SyncFailed(*error.args) from None
        finally:
            os.close(descriptor)

    def free_bytes(self, path: Path) -> int:
        status = os.statvfs(path)
        return status.f_bavail * status.f_frsize

    def pin(self, file: File, position: int, length: int) -> ExitStack | None:
        """Splicing a page into a pipe copies nothing, and Linux evicts none that a pipe holds."""
        assert isinstance(file, LocalFile)
        end = position + length
        with suppress(OSError), ExitStack() as pipes:
            for start in range(position - position % _PAGE_BYTES, end, _PIPE_BYTES):
                if not self._pipes.acquire(blocking=False):
                    return None
                pipes.callback(self._pipes.release)
                size = min(_PIPE_BYTES, end - start)
                kept, filled = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                pipes.callback(os.close, kept)
                try:
                    fcntl.fcntl(filled, fcntl.F_SETPIPE_SZ, size)
                    if os.splice(file.fileno(), filled, size, offset_src=start) < size:
                        return None
                finally:
                    os.close(filled)
            return pipes.pop_all()
        return None
