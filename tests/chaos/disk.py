"""A node's disk: an ext4 file system in a file, which can be filled and can lose power."""

import fcntl
import os
import shutil
import struct
from contextlib import contextmanager, suppress

from tests.chaos.namespaces import run_tool

_BYTES = 4 << 30
_EXT4_IOC_SHUTDOWN = 0x8004587D
_WITHOUT_FLUSHING = struct.pack("I", 2)


class Disk:
    """A context manager that mounts it at `path`. Enter `Namespaces` first, to hide the mount."""

    def __init__(self, path):
        self.path = path
        self._image = path.with_suffix(".ext4")

    def __enter__(self):
        with self._image.open("wb") as image:
            image.truncate(_BYTES)
        run_tool("mkfs.ext4", "-q", "-m0", "-N65536", "-Elazy_journal_init", self._image)
        self._mount()
        return self

    def __exit__(self, *exception):
        run_tool("umount", "--lazy", self.path)
        self._image.unlink()

    def cut_power(self):
        """All that was not synced may be lost. No process may be using the disk."""
        folder = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(folder, _EXT4_IOC_SHUTDOWN, _WITHOUT_FLUSHING)
        finally:
            os.close(folder)
        run_tool("umount", self.path)
        self._mount()

    @contextmanager
    def filled(self, leaving_bytes):
        with (self.path / "filler").open("wb") as filler, suppress(OSError):
            # One that finds too little room fails, but keeps all that there was.
            os.posix_fallocate(
                filler.fileno(), 0, shutil.disk_usage(self.path).free - leaving_bytes
            )
        assert shutil.disk_usage(self.path).free < leaving_bytes + (16 << 20), "it did not fill"
        yield
        (self.path / "filler").unlink()

    def _mount(self):
        run_tool("mount", "-o", "loop,noinit_itable", self._image, self.path)
