"""A ROUTER socket that accepts TCP connections, and the bounds on what they make it hold.

libzmq has no such bound: its queues count whole messages, its size limit is for one frame, and it
shows nothing of a message before the last frame. But the kernel counts each connection's bytes, and
so does the channel. What libzmq has read and not delivered, it holds; likewise what it was given
and the peer has not acknowledged. A connection that holds too much is shut down, and libzmq then
frees it all as if the peer had left.
"""

import math
import mmap
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from time import process_time

import zmq

from mq.transport import sockets
from mq.transport.channel import Channel
from mq.transport.connection_usage import NEGLIGIBLE_BYTES, ConnectionUsage
from mq.transport.cpu_alarm import CpuAlarm
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog
from mq.transport.sockets import MAX_FRAME_BYTES, Frames, Socket
from mq.transport.zmq_port import Receiver, ZmqPort

MAX_MESSAGE_BYTES = MAX_FRAME_BYTES + (1 << 20)
"""On the wire, with all its frames."""

MAX_MESSAGE_MEMORY_BYTES = 64 << 20
"""An empty frame takes 2 bytes on the wire and 64 in memory, so memory is watched too."""

ALL_UNFINISHED_BYTES = 256 << 20
ALL_UNREAD_BYTES = 64 << 20
"""Beyond this, peers that have stopped reading are dropped."""

_STALLED_SECONDS = 1.0
_MOST_EXPANSION = 256
"""A frame of a few dozen bytes can keep one of libzmq's buffers of 8 KiB."""

_WATCH_SECONDS = 0.02
_SWEEP_SECONDS = 0.5
_SWEEP_GROWTH_BYTES = 2 << 20
"""The process's memory is watched often, which is cheap. Connections are looked at once it has
grown by this much, and else seldom."""

_BUSY_SHARE = 0.1
_ALARM_CPU_SECONDS = 0.005
"""Memory cannot grow much without CPU time. So a process that uses less than this share of a core
looks again only once it has used so much more, or at the next sweep."""

_NEWEST_CONNECTIONS = 16
"""At the limit on connections, each new one closes the oldest of this many before it. So those
that were there first are left alone, and a short visit such as `mq cluster health` gets in."""

_CROWDED_SECONDS = 10.0

_COMMAND_INTERVAL = 100
"""libzmq learns of a connection's first waiting message after so many receives at most."""


class ListeningPort(ZmqPort):
    def __init__(
        self,
        loop: Loop,
        unbound: Socket,
        listener_fd: int,
        receive: Receiver | Callable[[Frames], object],
        most_unread_bytes: float = math.inf,
        most_connections: float = math.inf,
        kept_bytes: Callable[[], int] = lambda: 0,
    ) -> None:
        """Beyond `most_unread_bytes`, even peers that read slowly are dropped. `kept_bytes` tells
        how much of the messages that it has received the process still holds."""
        super().__init__(loop, unbound, receive)
        self.channel.count_traffic()
        self._most_unread_bytes = most_unread_bytes
        self._most_connections = most_connections
        self._kept_bytes = kept_bytes
        self._crowded_until = -math.inf
        self._connections: dict[int, ConnectionUsage] = {}
        """The oldest first."""

        self._refusals = RefusalLog()
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._memory_bytes = self._unexplained_bytes = self._measure_memory()
        self._sweep_at = -math.inf
        address = f"inproc://connections-{unbound.underlying}"
        unbound.monitor(address, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        events = unbound.context.socket(zmq.PAIR)
        events.linger = events.rcvhwm = 0  # A full queue would block ZeroMQ's thread.
        events.connect(address)
        self._events = Channel(events)
        self._local_port = sockets.adopt(unbound, listener_fd).port
        loop.watch(events.fileno(), self._read_events)
        self._after = loop.after
        self._alarm = CpuAlarm(loop, self._keep_watch)
        self._next_watch = loop.after(_WATCH_SECONDS, self._keep_watch)
        self._watched_at, self._cpu_seconds = time.monotonic(), process_time()
        self._read_events()

    @property
    def is_crowded(self) -> bool:
        """Whether it has lately closed a connection because there were too many."""
        return time.monotonic() < self._crowded_until

    def _read_events(self) -> None:
        while frames := self._events.receive():
            event = int.from_bytes(frames[0][:2], sys.byteorder)
            fd = int.from_bytes(frames[0][2:], sys.byteorder)
            # A connection that another has replaced under its id ends without an event.
            if self._connections.pop(fd, None):
                self.channel.forget_traffic(fd)
            if event == zmq.EVENT_ACCEPTED:
                self._connections[fd] = ConnectionUsage(
                    fd, self.channel.traffic(fd), time.monotonic()
                )
        # Only now, since libzmq may have given an earlier event's descriptor to another.
        while len(self._connections) > self._most_connections:
            self._crowded_until = time.monotonic() + _CROWDED_SECONDS
            *_, oldest = islice(reversed(self._connections.values()), _NEWEST_CONNECTIONS + 1)
            self._drop(oldest, "There are too many. Raise the node's limit on open files.")

    def _measure_memory(self) -> int:
        _, resident, shared, *_ = os.pread(self._statm, 128, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def _keep_watch(self) -> None:
        now, cpu_seconds = time.monotonic(), process_time()
        is_busy = cpu_seconds - self._cpu_seconds >= _BUSY_SHARE * (now - self._watched_at)
        self._watched_at, self._cpu_seconds = now, cpu_seconds
        self._watch()
        self._alarm.set(0 if is_busy else _ALARM_CPU_SECONDS)
        seconds = 0 if is_busy else self._sweep_at - now
        self._next_watch.cancel()
        self._next_watch = self._after(max(seconds, _WATCH_SECONDS), self._keep_watch)

    def _watch(self) -> None:
        now, memory = time.monotonic(), self._measure_memory()
        growth = max(memory - self._memory_bytes, 0)
        self._memory_bytes = min(memory, self._memory_bytes)
        if growth < _SWEEP_GROWTH_BYTES and now < self._sweep_at:
            return
        self._memory_bytes, self._sweep_at = memory, now + _SWEEP_SECONDS
        self._read_events()
        self._measure_connections(now, memory, growth)
        self._bound_unfinished(now)
        self._bound_unread(now)

    def _measure_connections(self, now: float, memory: int, growth: int) -> None:
        explained, additions = self._kept_bytes(), []
        for each in self._connections.values():
            if (added := each.measure(now)) or each.is_charged:
                additions.append((each, added))
            explained += each.undelivered_bytes + each.unread_bytes
        all_added = sum(added for _, added in additions) or 1
        for each, added in additions:
            share = min(growth * added // all_added, added * _MOST_EXPANSION)
            each.charge_growth(share, self._unexplained_bytes, memory, explained)
        self._unexplained_bytes = memory - explained

    def _bound_unfinished(self, now: float) -> None:
        holders = [c for c in self._connections.values() if c.unfinished_bytes > NEGLIGIBLE_BYTES]
        is_over = sum(each.unfinished_bytes for each in holders) > ALL_UNFINISHED_BYTES
        if not (is_over or any(map(_is_oversized, holders))):
            return
        # Whole messages may only be waiting for this process. Connections take turns, so each
        # that has one delivers it now.
        self.drain(2 * len(self._connections) + _COMMAND_INTERVAL)
        self._sweep_at = now
        holders = [each for each in holders if not each.has_delivered]
        for each in holders:
            if _is_oversized(each):
                self._drop(each, "Its message is above the limit.")
        # First those that have stalled. Then the latest to begin, so that the others finish.
        holders.sort(key=lambda c: (now - c.advanced_at < _STALLED_SECONDS, -c.delivered_at))
        self._shed(
            holders,
            lambda each: each.unfinished_bytes,
            ALL_UNFINISHED_BYTES,
            "Its message was unfinished when memory was short.",
        )

    def _bound_unread(self, now: float) -> None:
        holders = [c for c in self._connections.values() if c.unread_bytes > NEGLIGIBLE_BYTES]
        holders.sort(key=lambda each: (each.drained_at, -each.unread_bytes))
        moving = sum(c.unread_bytes for c in holders if now - c.drained_at < _STALLED_SECONDS)
        self._shed(
            holders,
            lambda each: each.unread_bytes,
            min(max(ALL_UNREAD_BYTES, moving), self._most_unread_bytes),
            "It left replies unread when memory was short.",
        )

    def _shed(
        self,
        holders: Iterable[ConnectionUsage],
        size_of: Callable[[ConnectionUsage], int],
        most_bytes: float,
        reason: str,
    ) -> None:
        """Drop from the front until the rest fit."""
        sizes = {each: size_of(each) for each in holders if each.fd in self._connections}
        total = sum(sizes.values())
        for each, size in sizes.items():
            if total <= most_bytes:
                return
            total -= size
            self._drop(each, reason)

    def _drop(self, connection: ConnectionUsage, reason: str) -> None:
        del self._connections[connection.fd]
        self.channel.forget_traffic(connection.fd)
        # The descriptor is libzmq's, and may have been closed and become something else's.
        with suppress(OSError), unowned_socket(connection.fd) as peer:
            if peer.getsockname()[1:2] == (self._local_port,):
                host = peer.getpeername()[0].removeprefix("::ffff:")
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                peer.shutdown(socket.SHUT_RDWR)
                self._refusals.add(f"The connection from {host} is closed. {reason}")


def _is_oversized(connection: ConnectionUsage) -> bool:
    return (
        connection.undelivered_bytes > MAX_MESSAGE_BYTES
        or connection.growth_bytes > MAX_MESSAGE_MEMORY_BYTES
    )


@contextmanager
def unowned_socket(fd: int) -> Iterator[socket.socket]:
    """One of libzmq's. A duplicate would take a descriptor, just when there may be none."""
    unowned = socket.socket(fileno=fd)
    try:
        yield unowned
    finally:
        unowned.detach()
