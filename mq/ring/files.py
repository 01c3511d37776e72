"""Making a ring, and the descriptors by which its two ends find it."""

import os
from socket import socket

import posix_ipc
from msgspec import Struct

from mq.protocol.errors import InvalidConfig
from mq.ring.memory import format_ring, memory_bytes


class RingFiles(Struct, frozen=True):
    """A ring's descriptors. A child that inherits them can open either end."""

    memory: int
    readable: int
    """The eventfd that wakes the reader."""
    writable: int
    """The eventfd that wakes the writer."""

    @property
    def fds(self) -> tuple[int, int, int]:
        return self.memory, self.readable, self.writable

    def close(self) -> None:
        """Ends that are open already keep working: they hold descriptors of their own."""
        for fd in self.fds:
            os.close(fd)


class SocketRing(Struct, frozen=True):
    """A ring whose bells ring through a socket, which its owner reads. See `connection.py`."""

    memory: int
    readable: socket
    writable: socket


def create_ring(capacity_bytes: int) -> RingFiles:
    """An empty ring. It has no name, so it goes when the last process that holds it does."""
    memory = _allocate(memory_bytes(capacity_bytes))
    format_ring(memory)
    files = RingFiles(memory, os.eventfd(0, os.EFD_NONBLOCK), os.eventfd(0, os.EFD_NONBLOCK))
    for fd in files.fds:
        os.set_inheritable(fd, True)
    return files


def _allocate(size_bytes: int) -> int:
    try:
        shared = posix_ipc.SharedMemory(None, posix_ipc.O_CREX)
        try:
            shared.unlink()
            # Taking every page now makes a small /dev/shm an error here, not a SIGBUS later.
            os.posix_fallocate(shared.fd, 0, size_bytes)
            return os.dup(shared.fd)
        finally:
            shared.close_fd()
    except (OSError, posix_ipc.Error) as error:
        raise InvalidConfig(
            f"cannot take {size_bytes / 2**20:.1f} MiB of /dev/shm for a ring ({error}); "
            "make /dev/shm larger (in Docker, --shm-size) or run fewer shards"
        ) from None
