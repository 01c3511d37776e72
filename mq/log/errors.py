"""How a log fails, and what an operating system's error means for it."""

import errno
from pathlib import Path

from mq.protocol.errors import CorruptRecord, DiskFull, Error, StorageFailed


class LogDamaged(CorruptRecord):
    """Something that was synced is missing or has changed."""

    path: Path | None = None
    offset: int | None = None
    """In a segment file, the batches are sound up to here."""

    @classmethod
    def at(cls, path: Path, problem: str, offset: int | None = None) -> "LogDamaged":
        where = path if offset is None else f"{path} at offset {offset}"
        error = cls(
            f"{where}: {problem}. The files are left as they are; "
            "if no other replica has them, stop the node and run `mq log repair`."
        )
        error.path, error.offset = path, offset
        return error


class WouldBlock(Exception):
    """The read needs the device: run it again on a helper thread."""


class ReadStale(Exception):
    """The log was cut or deleted after the read was planned: plan it again."""


class SyncFailed(OSError):
    """An fsync failed. Whatever the cause, the kernel may have dropped the bytes."""


def explain(error: OSError | Error, folder: Path) -> Error:
    """`DiskFull` if a later attempt is safe and may succeed, else an error that is final."""
    if isinstance(error, Error):
        return error
    if error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, SyncFailed):
        return DiskFull(f"The disk that holds {folder} is full. Free space or lower retention.")
    return StorageFailed(f"{folder} is offline after a disk error ({error}). Check the disk.")
