"""The files that a shard shares with the listener, so that a response can be sent from them."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

from mq.protocol.sendfile import FILE_SET, MAX_SHARED_FILES


class OpenFiles(NamedTuple):
    number: int
    descriptors: list[int]
    is_whole: bool
    """False if the process had no room for them all."""


class FileReceiver:
    """Receives the descriptors that one shard shares, and tells it when they are closed."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._arrived: dict[int, OpenFiles] = {}

    def take(self, number: int) -> OpenFiles:
        """A set of files is sent before the reply that names it, but others may come first."""
        while number not in self._arrived:
            packet, descriptors, flags, _ = socket.recv_fds(
                self._socket, FILE_SET.size, MAX_SHARED_FILES
            )
            (arrived,) = FILE_SET.unpack(packet)
            self._arrived[arrived] = OpenFiles(arrived, descriptors, not flags & socket.MSG_CTRUNC)
        return self._arrived.pop(number)

    def release(self, files: OpenFiles) -> None:
        for descriptor in files.descriptors:
            os.close(descriptor)
        with suppress(ConnectionError):  # The shard has stopped first.
            self._socket.send(FILE_SET.pack(files.number))
