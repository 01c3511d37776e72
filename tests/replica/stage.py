"""Shards on simulated disks. The test plays the coordinator, the network and the clients."""

import itertools
import math
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mq.log import Storage, StorageLimits, replay_journals
from mq.process.supervision import Update
from mq.protocol import fetch, produce
from mq.protocol.control import AddPartitionsOnLeader, ListOffsets
from mq.protocol.metadata import Deletion, MetadataDelta, Node, Partition, PartitionId, Topic
from mq.protocol.replication import RecordsDeleted, ShardId
from mq.protocol.settings import TopicConfig
from mq.protocol.wire import Header, Kind, decode_error, decode_header
from mq.records import RecordCursor
from mq.replica.effects import (
    Disconnect,
    Reply,
    SendFetchResponse,
    SendPeerRequest,
    SendPeerResponse,
)
from mq.replica.host import TICK_SECONDS, ReplicaHost
from tests.records.batches import build_batch
from tests.simulation.disk import SimulatedDisk, SimulatedIoThreads

PARTITION = PartitionId(7, 0)
ROOT = Path("/partitions")
LAG_SECONDS = 3.0


class Call:
    """A request to a shard. `result` stays `None` until the reply comes."""

    def __init__(self, decode):
        self._decode = decode
        self.result = None

    def complete(self, header, body):
        refused = decode_header(header).kind is Kind.ERROR
        self.result = decode_error(body) if refused else self._decode(body)


class Shard:
    def __init__(self, stage, node_id):
        self.id = ShardId(node_id, 0)
        self.disk = SimulatedDisk()
        self.epoch = 0
        self.reports = []
        self._stage = stage
        self.boot()

    def boot(self):
        self.epoch += 1
        self.threads = SimulatedIoThreads()
        replay_journals(self.disk, ROOT)
        limits = StorageLimits(reserve_bytes=1 << 20)
        self.host = ReplicaHost(
            self.id,
            self._stage,
            lambda listener: Storage(self.disk, self.threads, ROOT, limits, listener),
            self.threads,
            LAG_SECONDS,
        )

    @property
    def log(self):
        return self.host.replicas.get(PARTITION).log

    def segment_files(self):
        return [path for path in self.disk.files(ROOT) if path.suffix == ".log"]


class Stage:
    def __init__(self, nodes=3, min_isr=2, **settings):
        self.now = 1000.0
        self.cut_off = set()
        """Nodes whose messages to and from peers are lost."""
        self.largest_reply_bytes = math.inf
        """A longer reply to a replica fetch takes more time than its follower waits."""
        self.slow_disks = set()
        """Nodes whose I/O threads stand still."""
        self.stores_deletions = True
        self.shards = {node_id: Shard(self, node_id) for node_id in range(1, nodes + 1)}
        self.topic = Topic(PARTITION.topic_id, "orders", 1, TopicConfig(**settings))
        ids = tuple(self.shards)
        self.state = Partition(PARTITION, 0, ids, (0,) * nodes, 1, 0, ids, min_isr)
        self._numbers = itertools.count(1)
        self._calls = {}
        self.decide()

    def __getitem__(self, node_id):
        return self.shards[node_id]

    def monotonic(self):
        return self.now

    time = monotonic

    # The coordinator.

    def decide(self, tell=None, **changes):
        """Store a change to the partition, and tell every node or only some."""
        self.state = replace(self.state, version=self.state.version + 1, **changes)
        self.publish(tell, topics=(self.topic,), partitions=(self.state,))

    def elect(self, leader, tell=None, **changes):
        self.decide(tell, leader=leader, leader_epoch=self.state.leader_epoch + 1, **changes)

    def publish(self, tell=None, **records):
        nodes = tuple(
            Node(n, shard.epoch, True, "", "", ("",), disk_full=shard.host.storage.full)
            for n, shard in self.shards.items()
        )
        snapshot = MetadataDelta("cluster", None, next(self._numbers), 1, 1, nodes, **records)
        for node_id in self.shards if tell is None else tell:
            self[node_id].host.update(Update(self[node_id].epoch, snapshot))
        self.settle()

    def add_partition(self, node_id, producer_id, epoch=0, coordinator_epoch=1, round=0):
        """`None`, or why the partition was not added."""
        request = AddPartitionsOnLeader(coordinator_epoch, producer_id, epoch, (PARTITION,), round)
        result = self._control(node_id, request).result
        return result[0] and result[0].error() if isinstance(result, tuple) else result

    def coordinator_produce(self, node_id, batch, coordinator_epoch=1):
        body = produce.encode_coordinator_request(coordinator_epoch, [(PARTITION, batch)])
        return self.call(
            node_id, Kind.COORDINATOR_PRODUCE, body, lambda body: produce.decode_reply(body)[0]
        )

    # Clients.

    def produce(
        self, node_id, *values, wait_for_isr=True, placed_for=0, client=None, **batch_options
    ):
        batch = build_batch(values, timestamp=int(self.now * 1000), **batch_options)
        return self.send(node_id, batch, wait_for_isr, placed_for, client)

    def send(self, node_id, batch, wait_for_isr=True, placed_for=0, client=None):
        sizes = [(PARTITION, len(batch))]
        body = produce.encode_table(wait_for_isr, sizes, placed_for=[placed_for]) + batch
        return self.call(
            node_id, Kind.PRODUCE, body, lambda body: produce.decode_reply(body)[0], client
        )

    def fetch(
        self,
        node_id,
        offset=0,
        *,
        wait_ms=0,
        leader_epoch=None,
        last_epoch=None,
        committed=False,
        client=None,
        session=0,
        sequence=0,
        max_bytes=1 << 20,
    ):
        """The result is a list of values, or a notice. Only a session's first lists a position."""

        def decode(body):
            for _, section in fetch.decode_reply(body):
                if not isinstance(section, fetch.Records):
                    return section
                self.next_offset = section.next_offset
                return [
                    record.value for record in RecordCursor(section.batches, "orders", 0, offset)
                ]
            return []

        epoch = self.state.leader_epoch if leader_epoch is None else leader_epoch
        position = fetch.Position(PARTITION, epoch, offset, last_epoch)
        listed = [] if sequence else [position]
        request = fetch.Fetch(wait_ms, max_bytes, listed, committed, session, sequence)
        return self.call(node_id, Kind.FETCH, fetch.encode_request(request), decode, client)

    def offsets(self, node_id, timestamp_ms=None):
        return self._control(node_id, ListOffsets((PARTITION,), timestamp_ms, True)).result[0]

    def _control(self, node_id, request):
        body = msgspec.json.encode(request)
        return self.call(node_id, Kind.CONTROL, body, request.decode_reply)

    def call(self, node_id, kind, body, decode, client=None):
        number = next(self._numbers)
        client = client or b"%d" % number
        call = self._calls[number] = Call(decode)
        header = Header(kind, number, 0, len(body))
        self[node_id].host.request(client, header, memoryview(bytearray(body)))
        self.settle()
        return call

    # The network and time.

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for shard in self.shards.values():
                shard.host.tick()
            self.settle()

    def heal(self):
        """Reconnect everybody, and wait for the followers to begin new sessions."""
        self.cut_off.clear()
        self.wait(2.5)

    def settle(self):
        while sum(map(self._step, self.shards.values())):
            pass

    def _step(self, shard):
        if shard.id.node not in self.slow_disks:
            shard.threads.drain()
        effects = shard.host.end_turn()
        for effect in effects:
            match effect:
                case Reply(_, header, body):
                    self._calls[decode_header(header).request_id].complete(header, body)
                case SendFetchResponse(caller, response):
                    header = caller.header
                    self._calls[header.request_id].complete(header.reply(0), _read(response))
                case SendPeerResponse(peer, response):
                    message = _read(response)
                    in_time = len(message) <= self.largest_reply_bytes
                    if in_time and not self.cut_off & {shard.id.node, int(peer)}:
                        self[int(peer)].host.peer_response(shard.id, message)
                case SendPeerRequest(leader, _, message):
                    if not self.cut_off & {shard.id.node, leader.node}:
                        self[leader.node].host.peer_request(
                            b"%d" % shard.id.node, memoryview(message)
                        )
                case Disconnect():
                    pass
                case RecordsDeleted(_, leader_epoch, below) if self.stores_deletions:
                    self.decide(deletion=Deletion(below, leader_epoch))
                case report:
                    shard.reports.append(report)
        return len(effects) + (shard.id.node not in self.slow_disks and shard.threads.pending)


def _read(response):
    buffer = memoryview(bytearray(response.size))
    length = response.fill(buffer, wait=True)
    response.finish()
    return buffer[:length]
