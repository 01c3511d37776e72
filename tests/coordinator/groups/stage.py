"""The group core over real shards on simulated disks. The test plays everything else."""

import itertools
from collections import deque
from random import Random

import msgspec
from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Reply, RouterRequest, Turn
from mq.coordinator.groups.coordinator import GroupCoordinator
from mq.coordinator.leader_requests import LeaderRequests
from mq.process.supervision import Update
from mq.protocol import fetch
from mq.protocol.classic_groups import ClassicRequest
from mq.protocol.errors import Error
from mq.protocol.groups import (
    Assignment,
    Commit,
    CommitOffsets,
    CommittedOffset,
    DescribeGroup,
    GroupHeartbeat,
    GroupRequest,
    InstanceInUse,
    JoinGroup,
    LeaveGroup,
    MemberIdentity,
)
from mq.protocol.metadata import MetadataDelta, Node, PartitionId, Topic
from mq.protocol.settings import TopicConfig
from mq.protocol.view import View
from mq.protocol.wire import Kind
from mq.records import RecordCursor
from tests.replica import stage as replicas

_REQUEST = msgspec.json.Decoder(GroupRequest | ClassicRequest)
STEP = 1 / 8


class Call:
    def __init__(self, request):
        self.request = request
        self.result = None


class Term:
    """One coordinator, wired as `mq.coordinator.core` wires it."""

    def __init__(self, stage):
        self.view = View()
        self.view.apply(stage.snapshot())
        self.turn = Turn(stage.now)
        self.sure_of_lease = True
        self.leaders = LeaderRequests(self.turn, self.view, stage.random)
        self.groups = GroupCoordinator(
            self.turn, self.view, self.leaders, stage.random, stage.wall_clock_ms, lambda _: None
        )
        self.to_routers = deque()
        self.open = []
        self._stage = stage

    @property
    def due(self):
        return min(self.groups.due, self.leaders.due)

    def event(self, action, *arguments):
        self.turn.now = self._stage.now
        self.groups.begin(sure_of_lease=self.sure_of_lease)
        action(*arguments)
        self.leaders.review()
        self.groups.end()
        effects, self.turn.effects = self.turn.effects, []
        for effect in effects:
            match effect:
                case RouterRequest():
                    self.to_routers.append(effect)
                case Reply(call, result):
                    assert call.result is None, "a request was answered twice"
                    if not isinstance(result, Error):
                        result = call.request.decode_reply(msgspec.json.encode(result))
                    call.result = result
                case LogLine():
                    self._stage.log.append(effect.text)


class Stage(replicas.Stage):
    def __init__(self, nodes=1, **partition_counts):
        self.random = Random(0)
        self.epoch = 1
        self.topics = {}
        self.term = None
        self.deposed = []
        self.members = []
        self.member_numbers = itertools.count(1)
        self.log = []
        self.writes_allowed = None
        """How many more requests of the coordinator reach a shard, if that is limited."""
        self.answers_lost = False
        super().__init__(nodes, min(nodes, 2), flush_messages=1)
        for name, count in (partition_counts or {"orders": 4}).items():
            self.set_topic(name, count)
        self.take_over()

    def wall_clock_ms(self):
        return int(self.now * 1000)

    # Cluster control.

    def snapshot(self, deleted=()):
        nodes = tuple(Node(n, s.epoch, True, str(n), "", ("",)) for n, s in self.shards.items())
        topics = (replace(self.topic, name="__offsets"), *self.topics.values())
        partitions = [self.state]
        for topic in self.topics.values():
            elsewhere = replace(self.state, replicas=(), slots=(), leader=None, isr=())
            ids = [PartitionId(topic.id, number) for number in range(topic.partition_count)]
            partitions += [replace(elsewhere, id=each) for each in ids]
        revision = next(self._numbers)
        return MetadataDelta(
            "c", None, revision, 1, self.epoch, nodes, topics, tuple(partitions), deleted
        )

    def publish(self, tell=None, deleted=(), **_):
        change = self.snapshot(deleted)
        for node_id in self.shards if tell is None else tell:
            self[node_id].host.update(Update(self[node_id].epoch, change))
        if self.term:
            self.term.view.apply(change)
            self.term.event(self.term.groups.follow, change)
        self.settle()
        self.run()

    def set_topic(self, name, partition_count):
        topic_id = self.topics[name].id if name in self.topics else 100 + next(self._numbers)
        self.topics[name] = Topic(topic_id, name, partition_count, TopicConfig())
        self.publish()

    def delete_topic(self, name):
        self.publish(deleted=(self.topics.pop(name).id,))

    def partition(self, number, topic="orders"):
        return PartitionId(self.topics[topic].id, number)

    def take_over(self, old_one_lives=False, tell=None):
        if old_one_lives:
            self.deposed.append(self.term)
        self.term, self.writes_allowed = None, None
        self.epoch += 1
        self.publish(tell)
        self.term = self.new_term()
        for member in self.members:
            member.poll = None
        self.run()

    def new_term(self):
        return Term(self)

    # Clients.

    def submit(self, request, term=None, run=True):
        term, call = term or self.term, Call(request)
        term.event(term.groups.request, call, _REQUEST.decode(msgspec.json.encode(request)))
        if run:
            self.run()
        return call

    def ask(self, request, term=None):
        call = self.submit(request, term)
        for _ in range(100):
            if isinstance(call.result, Error):
                raise call.result
            if call.result is not None:
                return call.result
            self.wait(STEP)
        raise AssertionError(f"{request} got no answer")

    def join(self, *topics, **options):
        member = Member(self, topics or ("orders",), **options)
        member.join()
        return member

    def describe(self, group="billing"):
        return self.ask(DescribeGroup(group))

    def offsets(self, group="billing"):
        partitions = self.describe(group).partitions
        return {
            each.partition.number: each.committed.offset for each in partitions if each.committed
        }

    def offsets_records(self):
        """The keys and values on the leader."""
        position = fetch.Position(self.state.id, self.state.leader_epoch, 0, None)
        body = fetch.encode_request(fetch.Fetch(0, 4 << 20, [position]))
        call = self.call(self.state.leader, Kind.FETCH, body, fetch.decode_reply)
        cursor = RecordCursor(call.result[0][1].batches, "__offsets", 0, 0)
        return [(record.key, record.value) for record in cursor]

    # Time.

    def wait(self, seconds):
        for _ in range(round(seconds / STEP)):
            super().wait(STEP)
            self.run()

    def run(self):
        """Do all that takes no more than a few milliseconds."""
        while any([*map(self._step_term, self._terms()), *(each.step() for each in self.members)]):
            pass

    def _terms(self):
        return [term for term in (self.term, *self.deposed) if term]

    def _step_term(self, term):
        if term.due <= self.now + 0.006:
            self.now = max(self.now, term.due)
            term.event(term.groups.tick)
            return True
        if term.to_routers:
            ask = term.to_routers.popleft()
            if self.writes_allowed != 0:
                self.writes_allowed = self.writes_allowed and self.writes_allowed - 1
                call = self.call(int(ask.address), ask.header.kind, ask.body, bytes)
                term.open.append((ask.header.request_id, call))
            return True
        for request_id, call in term.open:
            if call.result is not None:
                term.open.remove((request_id, call))
                if not self.answers_lost:
                    term.event(term.leaders.answered, request_id, call.result)
                return True
        return False


class Member:
    """It keeps a heartbeat open, and lets go at once, unless told otherwise."""

    def __init__(self, stage, topics, group="billing", instance=None, session=3, max_poll=10):
        self.stage = stage
        number = next(stage.member_numbers)
        self.sender = MemberIdentity(group, f"m{number}", instance)
        self.joining = JoinGroup(
            self.sender, f"host:{number}", topics, session * 1000, max_poll * 1000
        )
        self.assignment = self.poll = self.error = None
        self.released = 0
        self.alive = self.yielding = True
        self.stuck = ()
        self.history = []
        """The numbers of its partitions after each assignment."""
        self._retry_at = 0
        self._sequence = itertools.count()

    @property
    def ownerships(self):
        return {ownership.partition: ownership for ownership in self.assignment.ownerships}

    @property
    def numbers(self):
        return {partition.number for partition in self.ownerships}

    def ownership(self, number):
        return self.ownerships[self.stage.partition(number)]

    def join(self):
        reply = self.stage.ask(self.joining)
        if isinstance(reply, InstanceInUse):
            self.joining = replace(self.joining, replaces=reply.member_id, is_dead=True)
            reply = self.stage.ask(self.joining)
        self._hear(reply)
        self.stage.members.append(self)
        self.stage.run()

    def heartbeat(self, **changes):
        seen, sequence = self.assignment.version, next(self._sequence)
        request = GroupHeartbeat(self.sender, sequence, seen, self.released, stuck=self.stuck)
        return replace(request, **changes)

    def beat(self):
        self.poll = None
        self.stage.run()

    def committing(self, offsets, recovered=False, **bookmark):
        ownerships = {number: self.ownership(number) for number in offsets}
        commits = tuple(
            Commit(
                ownership.partition,
                ownership.number,
                CommittedOffset(offsets[number], **bookmark),
                recovered,
            )
            for number, ownership in ownerships.items()
        )
        return CommitOffsets(self.sender, next(self._sequence), commits)

    def commit(self, offsets, **options):
        return self.stage.ask(self.committing(offsets, **options))

    def leave(self, reason="closed"):
        self.alive = False
        self.stage.ask(LeaveGroup(self.sender, reason))

    def step(self):
        if not self.alive or self.error or not self.stage.term:
            return False
        if self.poll and self.poll.result is not None:
            result, self.poll = self.poll.result, None
            if isinstance(result, Error) and result.retriable:
                self._retry_at = self.stage.now + STEP
            elif isinstance(result, Error):
                self.error = result
            elif isinstance(result, Assignment):
                self._hear(result)
            return True
        if self.yielding and self.released < self.assignment.version:
            self.released, self.poll = self.assignment.version, None
        if self.poll is None and self.stage.now >= self._retry_at:
            self.poll = self.stage.submit(self.heartbeat(), run=False)
            return True
        return False

    def _hear(self, assignment):
        if self.assignment is None or assignment.version > self.assignment.version:
            self.assignment = assignment
            self.history.append(self.numbers)
