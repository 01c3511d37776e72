"""A shard's sockets to the shards of other nodes: one that followers pull from, and one to each
leader that it follows."""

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
from mq.transport.loop import Loop, ZmqPort
from mq.transport.sockets import Context, Frames

logger = logging.getLogger(__name__)

_QUEUED_MESSAGES = 32


class Peers:
    def __init__(self, loop: Loop, listener_fd: int, host: ReplicaHost, key: Key | None) -> None:
        self._key = key
        self._loop = loop
        self._host = host
        self._context = Context()
        self._leaders: dict[ShardId, ZmqPort] = {}
        self._has_warned = False
        listening = sockets.router(
            self._context, send_queue=_QUEUED_MESSAGES, receive_queue=_QUEUED_MESSAGES
        )
        curve.admit_nodes(loop, listening, key, "replication")
        self._followers = ListeningPort(loop, listening, listener_fd, self._receive_request)

    def send_request(self, leader: ShardId, address: str, message: bytes) -> None:
        if leader not in self._leaders:
            try:
                socket = sockets.dealer(self._context, receive_queue=_QUEUED_MESSAGES)
            except zmq.ZMQError as error:  # It takes a descriptor. An unanswered pull is repeated.
                logger.warning("Cannot connect to node %d for now: %s", leader.node, error)
                return
            # The first pull waits for the connection. Should it go stale, the leader can tell.
            socket.immediate = False
            curve.present(socket, self._key)
            sockets.connect(socket, Address.parse(address))
            self._leaders[leader] = ZmqPort(
                self._loop, socket, partial(self._receive_response, leader)
            )
        self._leaders[leader].send(message)

    def disconnect(self, leader: ShardId) -> None:
        if port := self._leaders.pop(leader, None):
            port.close()

    def send_response(self, peer: bytes, message: memoryview) -> None:
        self._followers.send(peer, message)

    def _receive_request(self, frames: Frames) -> None:
        self._deliver(frames[1], partial(self._host.peer_request, bytes(frames[0])))

    def _receive_response(self, leader: ShardId, frames: Frames) -> None:
        self._deliver(frames[0], partial(self._host.peer_response, leader))

    def _deliver(self, frame: bytes | memoryview, handle: Callable[[memoryview], None]) -> None:
        try:
            handle(memoryview(frame))
        except Error as error:
            if not self._has_warned:
                logger.warning("Ignoring what is not replication on the peer port: %s", error)
            self._has_warned = True
