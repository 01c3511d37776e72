"""The shell of a coordinator, as in `mq.coordinator.process`, around the real core."""

from random import Random

import msgspec

from mq.coordinator.core import Coordinator, Request
from mq.coordinator.effects import LogLine, Notify, Reply, RouterRequest, StoreRead, StoreSwap
from mq.coordinator.store.metadata_log import LeaseHolder
from mq.process.supervision import ActiveCoordinator
from mq.protocol import membership, wire
from mq.protocol.errors import Error
from tests.simulation.events import Process, Violation
from tests.simulation.network import Traffic
from tests.simulation.router import Connection

_REQUEST = msgspec.json.Decoder(Request)


class CoordinatorProcess(Process):
    def __init__(self, node):
        world = self._world = node.world
        super().__init__(world.clock, f"coordinator {node.id}")
        self.node = node
        self._core = Coordinator(
            LeaseHolder(node.id, node.folder.id, node.coordinator_address),
            cluster_id=node.folder.cluster_id,
            highest_revision=node.folder.highest_revision,
            term_id=node.folder.term_id,
            store_name="simulated",
            random=Random(world.random.getrandbits(64)),
            wall_clock_ms=lambda: int(world.clock.time() * 1000),
        )
        self._connections = {}
        self.wake_by(world.clock.now)

    def receive(self, peer, frame):
        message = membership.decode_to_coordinator(frame)
        self._carry_out(self._core.receive(peer, message, self.clock.now))

    def request(self, client, header, body):
        caller = (self.node.plane, client, header)
        request = wire.decode_json(body, _REQUEST)
        self._carry_out(self._core.request(caller, request, self.clock.now))

    def received(self, address, frames):
        header, body = wire.decode_header(bytes(frames[0])), bytes(frames[1])
        reply = wire.decode_error(body) if header.kind is wire.Kind.ERROR else body
        self._carry_out(self._core.router_answered(header.request_id, reply, self.clock.now))

    def disconnected(self, address):
        del self._connections[address]

    def kill(self):
        super().kill()
        for connection in self._connections.values():
            connection.abandon()

    def stop(self):
        self._carry_out(self._core.stop(self.clock.now))

    def end_turn(self):
        if self.clock.now >= self._core.due:
            self._carry_out(self._core.tick(self.clock.now))
        self.wake_by(self._core.due)

    def _store_answered(self, result):
        self._carry_out(self._core.store_answered(result, self.clock.now))

    def _carry_out(self, effects):
        world = self._world
        for effect in effects:
            match effect:
                case Notify():
                    frame = membership.encode(effect.notice)
                    for peer in effect.peers:
                        node = world.nodes[int(peer)]
                        world.network.send(
                            self.node.id, node.id, Traffic.MEMBERSHIP, node.hear, frame
                        )
                case StoreRead() | StoreSwap():
                    world.store.call(self, effect, self._store_answered)
                case Reply():
                    _reply(*effect.caller, effect.result)
                case RouterRequest():
                    self._send(effect)
                    weather, random = world.network.weather, world.random.random
                    if weather.duplicated and random() < weather.duplicated:
                        self.after(weather.longest_delay_seconds * random(), self._send, effect)
                case LogLine():
                    self.clock.note(self, "%s", effect.text)
                case ActiveCoordinator():
                    self.after(0, self.node.hint, effect)
                case _:
                    raise Violation(f"{self} gives up: {effect}")

    def _send(self, request):
        """A router that is down never hears it."""
        world, address = self._world, request.address
        plane = next(node.plane for node in world.nodes.values() if str(node.address) == address)
        if plane and address not in self._connections:
            self._connections[address] = Connection(
                world, self, address, plane.router, self.node.id
            )
        if connection := self._connections.get(address):
            connection.send([request.header.encode(), request.body])


def _reply(plane, client, header, result):
    if plane is None:
        return
    if isinstance(result, Error):
        plane.router.pass_on(client, *header.refusal(result))
    else:
        body = msgspec.json.encode(result)
        plane.router.pass_on(client, header.reply(len(body)), body)
