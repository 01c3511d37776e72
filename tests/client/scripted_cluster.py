"""A session on a fake clock. Routers answer metadata by themselves; a test plays the shards."""

import math
from dataclasses import dataclass
from random import Random

import msgspec
from msgspec.structs import replace

from mq.client.net.requests import Connect
from mq.client.runtime.session import Session
from mq.protocol import control, fetch, wire
from mq.protocol.control import Metadata, NodeInfo, PartitionInfo, TopicInfo
from mq.protocol.settings import TopicConfig
from mq.records import RecordCursor, read_header
from mq.transport.address import Address
from tests.protocol import shard_side

ADDRESSES = {node: Address(f"node-{node}", 7650) for node in (1, 2, 3)}


def offsets(start, end, at_time=None):
    return control.Offsets(start, end, stable=end, size_bytes=0, at_time=at_time)


@dataclass
class Request:
    script: "ScriptedCluster"
    address: Address
    header: wire.Header
    frames: list
    session: dict | None = None
    """For a fetch: the positions that the shard keeps."""

    @property
    def node(self):
        return next(
            node for node, address in self.script.listeners.items() if address == self.address
        )

    @property
    def body(self):
        return memoryview(b"".join(self.frames))

    @property
    def batches(self):
        return [batch for _, batch in shard_side.decode_produce(self.body).batches]

    @property
    def numbers(self):
        """The epoch and first sequence of each batch."""
        return [(h.producer_epoch, h.base_sequence) for h in map(read_header, self.batches)]

    @property
    def values(self):
        return [record.value for batch in self.batches for record in RecordCursor(batch, "", 0, 0)]

    @property
    def fetch(self):
        return fetch.decode_request(self.body)

    @property
    def positions(self):
        """Where the partitions of a fetch's session stand, the next to be served first."""
        return list(self.session.values())

    def sections(self, body):
        """Reply to a fetch, and move its session on as a shard does."""
        session = self.session
        for position, section in fetch.decode_reply(body):
            if session.pop(position.partition, None) and isinstance(section, fetch.Records):
                moved = position._replace(offset=section.next_offset, last_epoch=None)
                session[position.partition] = moved
        self.reply(body)

    def reply(self, body):
        self._deliver([self.header.reply(len(body)), body])

    def results(self, *results):
        self.reply(shard_side.encode_produce_reply(results))

    def refuse(self, error):
        self._deliver(self.header.refusal(error))

    def _deliver(self, frames):
        self.script.session.received(self.address, frames, self.script.now)
        self.script.run()


class ScriptedCluster:
    def __init__(self, leaders=(1,), timeout=30.0, listeners=ADDRESSES, config=None):
        self.now = 0.0
        self.listeners = dict(listeners)
        self.session = Session([self.listeners[1]], timeout, Random(0))
        self.silent = set()
        self.stale = {}
        """What a node that is cut off goes on answering."""
        self.offsets = offsets(0, 0)
        self.metadata_requests = 0
        self.fetch_sessions = {}
        self._requests = []
        nodes = tuple(NodeInfo(n, 1, str(a), True, 1, None) for n, a in ADDRESSES.items())
        self.metadata = Metadata("cluster", 0, 1, 1, 1, nodes, ())
        self.set_topic(leaders, config=config)

    def set_topic(self, leaders, epoch=0, topic_id=7, config=None):
        partitions = tuple(PartitionInfo(n, n and 0, epoch, (1, 2, 3), (), 2, ()) for n in leaders)
        topic = TopicInfo(topic_id, "t", config or TopicConfig(), partitions)
        self.change(topics=(topic,) if leaders else ())

    def change(self, **fields):
        self.metadata = replace(self.metadata, revision=self.metadata.revision + 1, **fields)

    def start(self, operation):
        task = self.session.spawn(operation)
        self.run()
        return task

    def take(self):
        """The requests that shards and the coordinator have got since the last call."""
        taken, self._requests = self._requests, []
        return taken

    def expect(self, within=0.2):
        """The next request, which must come alone."""
        self.run(within, until=lambda: self._requests)
        (request,) = self.take()
        return request

    def run(self, seconds=0.0, until=lambda: False):
        end = self.now + seconds
        for _ in range(100_000):
            effects = self.session.advance(self.now)
            for effect in effects:
                self._carry_out(effect)
            while self.session.callbacks:
                self.session.callbacks.popleft()()
            if effects or self.session.deadline <= self.now:
                continue
            if self.now >= end or until():
                return
            self.now = min(self.session.deadline, end)
            assert self.now < math.inf
        raise AssertionError("the session never rests")

    def _carry_out(self, effect):
        if isinstance(effect, Connect):
            if effect.address in self.listeners.values():
                self.session.connected(effect.address, self.now)
            return
        header, *frames = map(bytes, effect.frames)
        request = Request(self, effect.address, wire.decode_header(header), frames)
        if request.header.kind is wire.Kind.FETCH:
            if request.fetch.sequence == 0:
                self.fetch_sessions[effect.address] = {}
            request.session = self.fetch_sessions[effect.address]
            request.session |= {p.partition: p for p in request.fetch.positions}
        asked = msgspec.json.decode(frames[0]) if request.header.kind is wire.Kind.CONTROL else {}
        if asked.get("type") == "GetMetadata":
            self.metadata_requests += 1
            known = self.stale.get(request.node, self.metadata)
            named = asked["topics"]
            topics = tuple(t for t in known.topics if named is None or t.name in named)
            answer = replace(known, answered_by=request.node, topics=topics)
        elif asked.get("type") == "ListOffsets":
            answer = [self.offsets] * len(asked["partitions"])
        else:
            self._requests.append(request)
            return
        if request.node not in self.silent:
            body = msgspec.json.encode(answer)
            self.session.received(effect.address, [request.header.reply(len(body)), body], self.now)
