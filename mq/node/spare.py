"""A file that a node gives up in order to start on a disk with no free space.

A start must write the folder's record, and perhaps a SQLite store, before retention or the deletion
of a topic can free anything.
"""

import os
from contextlib import suppress
from pathlib import Path

from mq.log import LocalDisk

SPARE_FILE = "spare"
SPARE_BYTES = 4 << 20


def give_up_or_renew(data_dir: Path) -> None:
    path, free_bytes = data_dir / SPARE_FILE, LocalDisk().free_bytes(data_dir)
    if free_bytes < SPARE_BYTES:
        path.unlink(missing_ok=True)
    elif free_bytes > 4 * SPARE_BYTES:
        with suppress(OSError), path.open("ab") as file:  # A node runs as well without it.
            os.posix_fallocate(file.fileno(), 0, SPARE_BYTES)
