"""Which version of IP to reach a host by. ZeroMQ tries only one, and must be told which."""

import ipaddress
import math
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

_FRESH_SECONDS = 1.0
_FIRST_WAIT_SECONDS = 0.05


@dataclass
class _Name:
    """A thread of its own looks it up, since a name server can take many seconds."""

    host: str
    is_ipv6_only: bool = False
    stale_at: float = -math.inf
    lookup: threading.Thread | None = None

    def look_up(self) -> None:
        with suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
            self.is_ipv6_only = all(family == socket.AF_INET6 for family, *_ in found)
        self.stale_at = time.monotonic() + _FRESH_SECONDS


_name_of = lru_cache(4096)(_Name)


def needs_ipv6(host: str) -> bool:
    """As far as is known yet, so ask again while connecting fails.

    A name with both kinds of address gets IPv4, as it does when a node listens on it.
    """
    with suppress(ValueError):
        return ipaddress.ip_address(host).version == 6
    name = _name_of(host)
    earlier = name.lookup
    if time.monotonic() >= name.stale_at and not (earlier and earlier.is_alive()):
        name.lookup = lookup = threading.Thread(target=name.look_up, name="mq-lookup", daemon=True)
        with suppress(RuntimeError):  # The interpreter is exiting, or is out of threads.
            lookup.start()
            lookup.join(0 if earlier else _FIRST_WAIT_SECONDS)
    return name.is_ipv6_only
