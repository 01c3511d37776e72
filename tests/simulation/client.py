"""The shell of a client, as in `mq.client.net.connections`, around a real session."""

from random import Random

from mq.client.net.requests import Connect
from mq.client.runtime.session import Session
from tests.simulation.events import Process
from tests.simulation.network import OUTSIDE, Traffic
from tests.simulation.router import Connection

_RECONNECT_SECONDS = 0.2
_PROMPT_SECONDS = 0.006  # A timer as short as `linger` is punctual; longer ones may ring late.


class Client(Process):
    def __init__(self, world, name, timeout_seconds):
        super().__init__(world.clock, name)
        self._world = world
        self._nodes = {node.address: node for node in world.nodes.values()}
        self.session = Session(
            list(self._nodes), timeout_seconds, Random(world.random.getrandbits(64))
        )
        self.session.requests.now = world.clock.now
        self.connections = {}
        self._tasks = []
        self._timer_slack_seconds = world.shape.metadata_seconds / 2

    def start(self, operation, on_done=None):
        """Run an operation of the session, and return its task."""
        task = self.session.spawn(operation, on_done)
        self._tasks.append(task)
        self.wake_by(self.clock.now)
        return task

    def unfinished(self):
        return None if all(task.done for task in self._tasks) else f"{self} is still at work"

    def kill(self):
        super().kill()
        for connection in self.connections.values():
            connection.abandon()

    def received(self, address, frames):
        self.session.received(address, frames, self.clock.now)

    def disconnected(self, address):
        del self.connections[address]
        self.session.disconnected(address, self.clock.now)
        self.after(_RECONNECT_SECONDS / 4, self._connect, address)

    def end_turn(self):
        session, now = self.session, self.clock.now
        for effect in session.advance(now):
            if isinstance(effect, Connect):
                self.after(self._world.network.latency(), self._connect, effect.address)
            elif connection := self.connections.get(effect.address):
                connection.send(effect.frames)
            else:
                session.unsent(effect.request_id, now)
        while session.callbacks and self.alive:
            session.callbacks.popleft()()
        slack = self._timer_slack_seconds if session.deadline > now + _PROMPT_SECONDS else 0
        self.wake_by(session.deadline + slack)

    def _connect(self, address):
        node, network = self._nodes[address], self._world.network
        if (
            node.plane is None
            or network.block_on(OUTSIDE, node.id, Traffic.CLIENT)
            or network.block_on(node.id, OUTSIDE, Traffic.CLIENT)
        ):
            self.after(_RECONNECT_SECONDS, self._connect, address)
            return
        self.connections[address] = Connection(self._world, self, address, node.plane.router)
        self.session.connected(address, self.clock.now)
