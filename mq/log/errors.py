"""How a log fails, and what an operating system's error means for it."""

import errno
from pathlib import Path

from mq.protocol.errors import Busy, CorruptRecord, DiskFull, Error, StorageFailed

LOST_JOURNAL_PROBLEM = "the node's journal was damaged, and may have had this log's last batches"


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


class OutOfFiles(Busy):
    """No file descriptor is free. The disk is sound, and nothing has changed on it."""


SHORTAGES = (DiskFull, OutOfFiles)
"""After these a later attempt is safe, and may succeed."""


class WouldBlock(Exception):
    """The read needs the device: run it again on an I/O thread."""


class ReadStale(Exception):
    """The log was cut or deleted after the read was planned: plan it again."""


class SyncFailed(OSError):
    """An fsync failed. Whatever the cause, the kernel may have dropped the bytes."""


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, SyncFailed)


def is_out_of_files(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def explain(error: OSError | Error, folder: Path) -> Error:
    """One of `SHORTAGES`, or else an error that is final."""
    if isinstance(error, Error):
        return error
    if is_out_of_files(error):
        return OutOfFiles(
            f"No file descriptor is free for {folder}. If this lasts, raise the node's limit on "
            "open files."
        )
    if is_out_of_space(error):
        return DiskFull(f"The disk that holds {folder} is full. Free space or lower retention.")
    return StorageFailed(f"{folder} is offline after a disk error ({error}). Check the disk.")
