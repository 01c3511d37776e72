"""The port of one client on this machine, which can write to both its rings at any moment.

So nothing is checked or filled where it lies. A request is copied out before any of it is read,
and a reply is finished in private memory and then copied in. The client's name comes from its
ticket. Backpressure is simple, as the rings are nobody else's: its requests are left unread.
"""

import math
from collections.abc import Callable
from socket import socket

from mq.protocol.errors import Error, InvalidRequest
from mq.protocol.wire import HEADER_BYTES, Buffer, Kind, decode_header
from mq.records import scratch
from mq.replica.effects import Caller
from mq.replica.fetch_response import FetchResponse
from mq.replica.host import ReplicaHost
from mq.ring import RingConnection
from mq.shard.ports.table import PortTable
from mq.transport.loop import Loop

MAX_IN_FLIGHT = 32
"""Twice a producer's window."""

STALL_SECONDS = 8.0
"""Replies that wait this long for room end the connection, since they may hold segments open. The
SDK has given their requests up by then."""

_BYTES_PER_TURN = 1 << 20
_REQUESTS_PER_TURN = {Kind.PRODUCE: 16, Kind.FETCH: 1}
"""A fetch is small, but asks for several turns' worth of bytes."""


class ShmPort:
    max_cold_reads = 1

    def __init__(
        self,
        loop: Loop,
        peer: socket,
        rings: RingConnection,
        kind: Kind,
        name: bytes,
        ports: PortTable,
        host: ReplicaHost,
        on_close: Callable[["ShmPort", Error | None], object],
    ) -> None:
        """The rings carry requests of one `kind`. `on_close` hears of any fault."""
        self._loop = loop
        self._fd = peer.fileno()
        self._rings: RingConnection | None = rings
        self._kind = kind
        self._ports = ports
        self._host = host
        self._on_close = on_close
        self._key = ports.add(self)
        self._client = self._key + name
        self._in_flight = 0
        self._stalls_at = math.inf
        loop.watch(self._fd, self.drain)
        loop.soon(self.drain)

    @property
    def has_room(self) -> bool:
        return self._rings is not None and not self._rings.writer.backlog_bytes

    def send(self, client: bytes, header: bytes, body: Buffer) -> None:
        if self._rings is None:
            return
        if self._in_flight == MAX_IN_FLIGHT:
            self._loop.soon(self.drain)
        self._in_flight -= 1
        try:
            self._rings.writer.send(header, body)
        except Error as fault:
            self.close(fault)

    def send_from_cache(self, caller: Caller, response: FetchResponse) -> None:
        body = scratch(response.size)
        length = response.fill(body, wait=False)
        self.send(caller.client, caller.header.reply(length), body[:length])

    def drain(self) -> None:
        if (rings := self._rings) is None:
            return
        try:
            if rings.hear():
                self._take_requests(rings)
            else:
                self.close()
        except Error as fault:
            self.close(fault)

    def check_progress(self, now: float) -> None:
        if self.has_room:
            self._stalls_at = math.inf
        elif now >= self._stalls_at:
            self.close(InvalidRequest(f"It has read no reply for {STALL_SECONDS:g} s."))
        else:
            self._stalls_at = min(self._stalls_at, now + STALL_SECONDS)

    def close(self, fault: Error | None = None) -> None:
        rings, self._rings = self._rings, None
        if rings is not None:
            self._loop.unwatch(self._fd)
            self._ports.remove(self._key)
            self._host.client_left(self._client)
            rings.discard()
            rings.hang_up()
            self._on_close(self, fault)

    def _take_requests(self, rings: RingConnection) -> None:
        if not self.has_room:
            return  # The client wakes the shard when it has read some replies.
        self._stalls_at = math.inf
        taken_bytes = 0
        for _ in range(min(_REQUESTS_PER_TURN[self._kind], MAX_IN_FLIGHT - self._in_flight)):
            if taken_bytes >= _BYTES_PER_TURN or (request := rings.reader.take()) is None:
                break
            taken_bytes += len(request)
            self._serve(request)
        if self._in_flight < MAX_IN_FLIGHT and not rings.reader.sleep():
            self._loop.soon(self.drain)

    def _serve(self, request: memoryview) -> None:
        header, body = decode_header(request[:HEADER_BYTES]), request[HEADER_BYTES:]
        if header.kind is not self._kind:
            raise InvalidRequest(f"Its rings carry {self._kind.name}, not {header.kind.name}.")
        if header.body_bytes != len(body):
            raise InvalidRequest(f"A header states {header.body_bytes:,} of {len(body):,} bytes.")
        self._in_flight += 1
        self._host.request(self._client, header, body)
