"""The shell of a shard, as in `mq.shard`, around the real replicas and the real log."""

from pathlib import Path

from mq.log import Storage, StorageLimits, WouldBlock
from mq.protocol.replication import ShardId
from mq.records import BYTES_PER_KEY
from mq.replica.effects import (
    Disconnect,
    Reply,
    SendFetchResponse,
    SendPeerRequest,
    SendPeerResponse,
)
from mq.replica.host import TICK_SECONDS, ReplicaHost
from tests.simulation.disk import PowerCut, SimulatedIoThreads
from tests.simulation.events import Process
from tests.simulation.network import Traffic

ROOT = Path("/partitions")


class Shard(Process):
    def __init__(self, plane, number):
        node = self.node = plane.node
        world = self._world = node.world
        super().__init__(world.clock, f"shard {node.id}.{number}")
        self.id = ShardId(node.id, number)
        self.settled_revision = 0
        self.stopped_durably = False
        self._plane = plane
        self._threads = SimulatedIoThreads(world.random.getrandbits(32))
        self._working = False
        limits = StorageLimits(
            reserve_bytes=world.shape.reserve_bytes,
            ballast_bytes=world.shape.reserve_bytes // 16,
            sync_interval_ms=world.shape.sync_interval_ms,
            compaction_bytes=world.shape.compaction_keys * BYTES_PER_KEY,
            busy_checkpoint_ms=2 * world.shape.sync_interval_ms,
            journal_file_bytes=world.shape.journal_file_bytes,
            journal_file_ms=world.shape.sync_interval_ms,
            tails_bytes=world.shape.tails_bytes,
        )

        def make_storage(listener):
            self.storage = Storage(node.disk, self._threads, ROOT, limits, listener)
            return self.storage

        self.host = ReplicaHost(
            self.id, world.clock, make_storage, self._threads, world.shape.lag_seconds
        )
        self.after(world.random.random() * TICK_SECONDS, self._tick)

    def call(self, handler, *arguments):
        try:
            super().call(handler, *arguments)
        except PowerCut:
            self.node.on_power_cut()

    def stop(self):
        self.host.stop()
        self.end_turn()
        self.stopped_durably = self.host.close()
        self.kill()

    def between_events(self):
        self._world.watcher.inspect(self)  # A leader may commit and resign in one turn.

    def end_turn(self):
        host = self.host
        while effects := host.end_turn():
            self._world.watcher.inspect(self)
            for effect in effects:
                self._carry_out(effect)
        self._world.watcher.inspect(self)
        if host.settled_revision != self.settled_revision:
            self.settled_revision = host.settled_revision
            self._plane.after(0, self._plane.hear_status)
        if not self._working and self._threads.pending:
            self._working = True
            self.after(self.node.disk_seconds * self._world.random.random(), self._work)

    def _tick(self):
        self.host.tick()
        self.after(TICK_SECONDS * (1 + 2 * self._world.random.random()), self._tick)  # Often late.

    def _work(self):
        self._working = False
        for _ in range(1 + self._world.random.getrandbits(3)):
            if not self._threads.step():
                return

    def _carry_out(self, effect):
        match effect:
            case SendPeerRequest(leader, _, message):
                self._send(leader.node, self._peer_request_arrives, leader, memoryview(message))
            case SendPeerResponse(peer, response):
                self._fill(response, self._respond_to_peer, peer)
            case Reply(client, header, body):
                self._plane.router.pass_on(client, header, body)
            case SendFetchResponse(caller, response):
                self._fill(response, self._respond_to_consumer, caller)
            case Disconnect():
                pass  # Late replies still arrive, which is harsher than a closed socket.
            case _:
                self.clock.note(self, "reports %s", effect)
                self._world.nemesis.reported(effect, self.node)
                self._plane.after(0, self._plane.hear_report, effect)

    def _fill(self, response, send, recipient):
        buffer = memoryview(bytearray(response.size))

        def filled(length):
            send(recipient, buffer[:length])
            response.finish()

        try:
            length = response.fill(buffer, wait=False)
        except WouldBlock:
            self._threads.submit(
                lambda: response.fill(buffer, wait=True), lambda job: filled(job.result())
            )
        else:
            filled(length)

    def _respond_to_consumer(self, caller, body):
        self._plane.router.pass_on(caller.client, caller.header.reply(len(body)), body)

    def _respond_to_peer(self, follower, message):
        self._send(follower.node.id, follower.call, follower.host.peer_response, self.id, message)

    def _peer_request_arrives(self, leader, message):
        """A request finds whichever process listens by then. The sender is its own address."""
        if plane := self._world.nodes[leader.node].plane:
            shard = plane.shards[leader.number]
            shard.call(shard.host.peer_request, self, message)

    def _send(self, target, deliver, *arguments):
        self._world.network.send(self.id.node, target, Traffic.REPLICATION, deliver, *arguments)
