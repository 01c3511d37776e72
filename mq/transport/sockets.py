"""ZeroMQ sockets with the options that mq relies on."""

import ipaddress
import math
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import zmq

from mq.protocol.limits import MAX_BODY_BYTES
from mq.transport.address import Address

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]
Frames = list[bytes | memoryview]

MAX_FRAME_BYTES = MAX_BODY_BYTES + (1 << 20)
"""libzmq drops a connection that sends more. A little above the limit for a body, so that a
request just over that limit still gets its named error."""

REDIAL_SECONDS = 3.0
"""ZeroMQ never again connects a socket whose handshake was refused, though the node at that address
may be given the right key later. So one that has been of no use for this long is replaced."""

_RECONNECT_MS = 50
_RECONNECT_MAX_MS = 250
_UNANSWERED_MS = 10_000

_LOOKUP_FRESH_SECONDS = 1.0
_FIRST_LOOKUP_SECONDS = 0.05


def router(context: Context, *, send_queue: int, receive_queue: int) -> Socket:
    """An unbound ROUTER. The queues count messages for each peer."""
    made = _socket(context, zmq.ROUTER, send_queue, receive_queue)
    made.router_mandatory = True
    made.maxmsgsize = MAX_FRAME_BYTES
    return made


def adopt(unbound: Socket, listener_fd: int) -> Address:
    """Accept connections on a listening TCP socket that the supervisor opened."""
    listener = socket.socket(fileno=listener_fd)
    address = Address(*listener.getsockname()[:2])
    listener.setblocking(False)
    unbound.ipv6 = address.is_ipv6
    unbound.set(zmq.USE_FD, listener.detach())
    unbound.bind(f"tcp://{address}")
    return address


def dealer(context: Context, *, send_queue: int = 64, receive_queue: int = 64) -> Socket:
    """An unconnected DEALER. It queues nothing while it has no peer, so sends fail until then."""
    made = _socket(context, zmq.DEALER, send_queue, receive_queue)
    made.immediate = True
    made.reconnect_ivl = _RECONNECT_MS
    made.reconnect_ivl_max = _RECONNECT_MAX_MS
    # TCP's own backoff would leave a healed network unused for many seconds.
    made.connect_timeout = 1000
    return made


def stream(context: Context) -> Socket:
    """An unconnected STREAM, which is plain TCP."""
    made = _socket(context, zmq.STREAM, send_queue=4, receive_queue=4)
    made.reconnect_ivl = _RECONNECT_MAX_MS
    return made


def connect(unconnected: Socket, address: Address) -> None:
    unconnected.ipv6 = needs_ipv6(address.host)
    unconnected.connect(f"tcp://{address}")


def reconnect(refused: Socket, address: Address) -> None:
    """See `REDIAL_SECONDS`."""
    with suppress(zmq.ZMQError):  # It may have forgotten the address.
        refused.disconnect(f"tcp://{address}")
    connect(refused, address)


def correct_ip_version(unanswered: Socket, address: Address) -> None:
    """A name may have got its address, or its lookup an answer, only after `connect`."""
    if bool(unanswered.ipv6) != needs_ipv6(address.host):
        reconnect(unanswered, address)


def _socket(context: Context, kind: int, send_queue: int, receive_queue: int) -> Socket:
    made = context.socket(kind)
    made.linger = 0
    made.sndhwm = send_queue
    made.rcvhwm = receive_queue
    # ZeroMQ's own heartbeats can abort the process when a queue is full (libzmq #3937).
    made.tcp_keepalive = 1
    made.tcp_keepalive_idle = 10
    made.tcp_keepalive_intvl = 2
    made.tcp_maxrt = _UNANSWERED_MS
    return made


@dataclass
class _HostLookup:
    """A thread of its own looks it up, since a name server can take many seconds."""

    host: str
    is_ipv6_only: bool = False
    stale_at: float = -math.inf
    lookup: threading.Thread | None = None

    def look_up(self) -> None:
        with suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
            self.is_ipv6_only = all(family == socket.AF_INET6 for family, *_ in found)
        self.stale_at = time.monotonic() + _LOOKUP_FRESH_SECONDS


_lookup_of = lru_cache(4096)(_HostLookup)


def needs_ipv6(host: str) -> bool:
    """ZeroMQ tries only one version of IP, and must be told which. The answer may lag behind the
    name server's, so ask again while connecting fails.

    A name with both kinds of address gets IPv4, as it does when a node listens on it.
    """
    with suppress(ValueError):
        return ipaddress.ip_address(host).version == 6
    name = _lookup_of(host)
    earlier = name.lookup
    if time.monotonic() >= name.stale_at and not (earlier and earlier.is_alive()):
        name.lookup = lookup = threading.Thread(target=name.look_up, name="mq-lookup", daemon=True)
        with suppress(RuntimeError):  # The interpreter is exiting, or is out of threads.
            lookup.start()
            lookup.join(0 if earlier else _FIRST_LOOKUP_SECONDS)
    return name.is_ipv6_only
