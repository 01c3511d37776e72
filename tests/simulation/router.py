"""The shell of a router, as in `mq.router`, and clients' TCP connections to it."""

from collections import deque

import msgspec

from mq.protocol import wire
from mq.protocol.control import GetMetadata
from mq.protocol.errors import Error, NotCoordinator
from mq.router.metadata import RouterMetadata
from tests.simulation.events import Process
from tests.simulation.network import OUTSIDE, Traffic

_RETRANSMIT_SECONDS = 0.2


class Router(Process):
    def __init__(self, plane):
        super().__init__(plane.clock, f"router {plane.node.id}")
        self.node = plane.node
        self.settled_revision = 0
        self.connections = {}
        self._plane = plane
        self._metadata = RouterMetadata(self.node.id)

    def update(self, update):
        self._metadata.apply(update.change)
        self.settled_revision = update.change.revision
        self._plane.after(0, self._plane.hear_status)

    def receive(self, client, header_frame, body):
        header = wire.decode_header(header_frame)
        try:
            if header.route == wire.ROUTER:
                request = msgspec.json.decode(body, type=GetMetadata)
                reply = msgspec.json.encode(self._metadata.describe(request))
                seconds = self.node.world.shape.metadata_seconds
                self.after(seconds, self._reply, client, header.reply(len(reply)), reply)
            elif header.route != wire.COORDINATOR:
                shard = self._plane.shards[header.route]
                shard.after(0, shard.host.request, client, header, memoryview(body))
            elif (coordinator := self.node.coordinator) is not None:
                coordinator.after(0, coordinator.request, client, header, bytes(body))
            else:
                raise NotCoordinator(f"The coordinator of node {self.node.id} is not ready.")
        except Error as error:
            self._reply(client, *header.refusal(error))

    def pass_on(self, client, header, body):
        self.call(self._reply, client, header, body)

    def kill(self):
        super().kill()
        for connection in list(self.connections.values()):
            connection.close()

    def _reply(self, client, header, body):
        if connection := self.connections.get(client):
            connection.to_client.put(connection.reply, [header, body])


class _Stream:
    """One direction of a connection: in order and once, however late."""

    def __init__(self, world, source, target, traffic):
        self._clock, self._network = world.clock, world.network
        self._route = (source, target, traffic)
        self._queue = deque()
        self.stalled_until = 0.0

    def put(self, deliver, *arguments):
        self._queue.append((deliver, arguments))
        if len(self._queue) == 1:
            network, arrival = self._network, self._clock.now + self._network.delay()
            if network.weather.delayed:
                network.late_until = max(network.late_until, arrival)
            self._clock.at(arrival, self._arrive)

    def _arrive(self):
        if self._clock.now < self.stalled_until or self._network.block_on(*self._route):
            self._clock.after(_RETRANSMIT_SECONDS, self._arrive)
            return
        deliver, arguments = self._queue.popleft()
        if self._queue:
            self._clock.after(self._network.latency(), self._arrive)
        deliver(*arguments)


class Connection:
    """What was sent before it broke still reaches the router, perhaps after its own retry."""

    def __init__(self, world, client, address, router, source=OUTSIDE):
        """`source` is the node of a client that is a coordinator."""
        self.router = router
        self.accepted_at = world.clock.now
        # A coordinator is cut off from a router when it is from the rest of that node.
        traffic = Traffic.CLIENT if source == OUTSIDE else Traffic.REPORTS
        self.to_client = _Stream(world, router.node.id, source, traffic)
        self._to_router = _Stream(world, source, router.node.id, traffic)
        self._client = client
        self._address = address
        self._id = next(world.serial_numbers).to_bytes(4, "big")
        self._open = True
        router.connections[self._id] = self

    def send(self, frames):
        router = self.router
        body = bytearray().join(frames[1:])
        self._to_router.put(router.call, router.receive, self._id, bytes(frames[0]), body)

    def reply(self, frames):
        if self._open:
            self._client.call(self._client.received, self._address, frames)

    def close(self):
        """From the router's side. The client notices after the last reply."""
        self.to_client.put(self.reset)

    def stall(self, seconds):
        self._to_router.stalled_until = self._client.clock.now + seconds

    def abandon(self):
        """Nothing comes back any more."""
        self._open = False
        self.router.connections.pop(self._id, None)

    def reset(self, linger_seconds=0.0):
        if self._open:
            self.stall(linger_seconds)
            self.abandon()
            self._client.call(self._client.disconnected, self._address)
