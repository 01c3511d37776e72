"""A shard's sockets to the shards of other nodes: one that listens, and one to each shard that it
fetches from or asks for a patch."""

import logging
from collections.abc import Callable
from functools import partial

import zmq

from mq.protocol.errors import Error
from mq.protocol.replication import ShardId
from mq.replica.host import ReplicaHost
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.keys import Key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from mq.transport.sockets import Context, Frames
from mq.transport.zmq_port import ZmqPort

logger = logging.getLogger(__name__)

_QUEUED_MESSAGES = 32


class Peers:
    def __init__(self, loop: Loop, listener_fd: int, host: ReplicaHost, key: Key | None) -> None:
        self._key = key
        self._loop = loop
        self._host = host
        self._context = Context()
        self._outgoing: dict[ShardId, ZmqPort] = {}
        self._has_warned = False
        listening = sockets.router(
            self._context, send_queue=_QUEUED_MESSAGES, receive_queue=_QUEUED_MESSAGES
        )
        curve.admit_nodes(loop, listening, key, "replication")
        self._listening = ListeningPort(loop, listening, listener_fd, self._receive_request)

    def send_request(self, shard: ShardId, address: str, message: bytes) -> None:
        if shard not in self._outgoing:
            try:
                socket = sockets.dealer(self._context, receive_queue=_QUEUED_MESSAGES)
            except zmq.ZMQError as error:  # It takes a descriptor. The request is repeated.
                logger.warning("Cannot connect to node %d for now: %s", shard.node, error)
                return
            # The first request waits for the connection. Should it go stale, the leader can tell.
            socket.immediate = False
            curve.present(socket, self._key)
            sockets.connect(socket, Address.parse(address))
            self._outgoing[shard] = ZmqPort(
                self._loop, socket, partial(self._receive_response, shard)
            )
        self._outgoing[shard].send(message)

    def disconnect(self, shard: ShardId) -> None:
        if port := self._outgoing.pop(shard, None):
            port.close()

    def send_response(self, peer: bytes, message: memoryview) -> None:
        self._listening.send(peer, message)

    def _receive_request(self, frames: Frames) -> None:
        self._deliver(frames[1], partial(self._host.peer_request, bytes(frames[0])))

    def _receive_response(self, shard: ShardId, frames: Frames) -> None:
        self._deliver(frames[0], partial(self._host.peer_response, shard))

    def _deliver(self, frame: bytes | memoryview, handle: Callable[[memoryview], None]) -> None:
        try:
            handle(memoryview(frame))
        except Error as error:
            if not self._has_warned:
                logger.warning("Ignoring what is not replication on the peer port: %s", error)
            self._has_warned = True
