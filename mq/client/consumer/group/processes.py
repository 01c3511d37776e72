"""Telling for certain that another process on this machine has ended.

A broken connection proves nothing, and process ids repeat from one container to the next. So a
process binds an abstract Unix socket, whose name the kernel frees when it ends, however it ends.
Such names belong to a network namespace, which the containers of a pod share. A mark says in which
namespace of which boot the name lies, and from any other nothing is known.
"""

import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_MARK = re.compile(r"([0-9a-f]{16})[0-9a-f]{16}")

_bound: dict[str, socket.socket] = {}
"""By mark. Nothing is ever sent to them."""


class LocalProcesses:
    def own_mark(self) -> str:
        """Up to 39 letters and digits that stand for this process."""
        with suppress(OSError):
            place = _place()
            if known := next((mark for mark in list(_bound) if mark.startswith(place)), None):
                return known
            mark, held = place + os.urandom(8).hex(), _socket()
            held.bind(_address(mark))
            _bound[mark] = held
            return mark
        return ""

    def has_ended(self, mark: str) -> bool:
        """True only if that is certain."""
        try:
            if (parts := _MARK.fullmatch(mark)) and parts[1] == _place():
                with _socket() as probe:
                    probe.connect(_address(mark))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False


def _place() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespace = os.readlink("/proc/thread-self/ns/net")
    return hashlib.sha256(f"{boot}{namespace}".encode()).hexdigest()[:16]


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _address(mark: str) -> str:
    return f"\0mq-process-{mark}"


def _forget() -> None:
    """A child that outlived its parent would keep the parent's name in use."""
    while _bound:
        _bound.popitem()[1].close()


os.register_at_fork(after_in_child=_forget)
