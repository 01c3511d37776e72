"""The port of all the clients that come over TCP. The router is trusted with its rings' memory,
so requests are checked and replies are filled where they lie."""

from mq.log import WouldBlock
from mq.process.ring_port import Envelope, RingPort, envelope_prefix, envelope_prefix_bytes
from mq.process.supervision import RingPair
from mq.protocol.wire import Buffer, decode_header
from mq.records import scratch
from mq.replica.effects import Caller
from mq.replica.fetch_response import FetchResponse
from mq.replica.host import ReplicaHost
from mq.shard.ports.table import KEY_BYTES, PortTable
from mq.transport.loop import Loop


class RouterPort:
    max_cold_reads = 4

    def __init__(self, loop: Loop, rings: RingPair, ports: PortTable, host: ReplicaHost) -> None:
        self._host = host
        self._rings = RingPort(loop, rings.requests, rings.replies, self._serve)
        self._replies = self._rings.writer
        self._key = ports.add(self)

    @property
    def has_room(self) -> bool:
        return not self._replies.backlog_bytes

    def send(self, client: bytes, header: bytes, body: Buffer) -> None:
        self._replies.send(envelope_prefix(client[KEY_BYTES:], header), body)

    def send_from_cache(self, caller: Caller, response: FetchResponse) -> None:
        client = caller.client[KEY_BYTES:]
        body_at = envelope_prefix_bytes(client)
        slot = self._replies.reserve(body_at + response.size)
        buffer = scratch(body_at + response.size) if slot is None else slot
        try:
            length = response.fill(buffer[body_at:], wait=False)
        except WouldBlock:
            self._replies.abort()
            raise
        buffer[:body_at] = envelope_prefix(client, caller.header.reply(length))
        if slot is None:
            self._replies.send(buffer[: body_at + length])
        else:
            self._replies.commit(body_at + length)

    def drain(self) -> None:
        self._rings.drain()

    def _serve(self, request: Envelope) -> None:
        self._host.request(self._key + request.client, decode_header(request.header), request.body)
