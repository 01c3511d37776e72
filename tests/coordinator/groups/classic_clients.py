"""Kafka's consumers, as the coordinator hears them through the listener."""

import struct

from mq.protocol.classic_groups import (
    ClassicHeartbeat,
    ClassicMemberIdentity,
    CommitClassic,
    GroupProtocol,
    IdOffered,
    JoinClassic,
    Joined,
    LeaveClassic,
    SyncClassic,
    SyncResult,
    Waiting,
)
from mq.protocol.errors import Error, PartitionsLost, Rebalancing
from mq.protocol.groups import CommittedOffset

HEARTBEAT_SECONDS = 0.5


def subscription(*topics, user_data=b""):
    names = b"".join(struct.pack(">h", len(each)) + each.encode() for each in topics)
    return struct.pack(">hi", 0, len(topics)) + names + user_data


def assignment(numbers, topic="orders"):
    return subscription(topic) + struct.pack(f">i{len(numbers)}i", len(numbers), *numbers)


def numbers_in(data):
    packed = data[len(assignment([])) :]
    return set(struct.unpack(f">{len(packed) // 4}i", packed))


class Client:
    """It joins, syncs and sends heartbeats by itself, and deals the partitions in turn."""

    def __init__(self, stage, group="billing", instance=None, protocols=("range",), **options):
        self.stage, self.group, self.instance = stage, group, instance
        self.name = f"client{next(stage.member_numbers)}"
        self.topics = options.pop("topics", ("orders",))
        self.protocols = protocols
        self.options = {
            "protocol_type": "consumer",
            "session_timeout_ms": 3000,
            "rebalance_timeout_ms": 10_000,
            **options,
        }
        self.member_id = self.joined = self.share = self.error = None
        self.poll = None
        """The open request. The stage drops it when the coordinator changes."""

        self.alive = self.rejoins = self.syncs = True
        self.history = []
        """The generation and the partitions of each share that it has heard."""

        self._next, self._not_before = self.joining, 0

    def start(self):
        self.stage.members.append(self)
        self.stage.run()
        return self

    @property
    def generation(self):
        return self.joined.generation if self.joined else None

    @property
    def sender(self):
        return ClassicMemberIdentity(self.group, self.generation, self.member_id, self.instance)

    @property
    def numbers(self):
        return None if self.share is None else numbers_in(self.share)

    def joining(self):
        data = subscription(*self.topics, user_data=self.name.encode())
        protocols = tuple(GroupProtocol(name, data) for name in self.protocols)
        sender = ClassicMemberIdentity(self.group, None, self.member_id, self.instance)
        return JoinClassic(sender, self.name, "10.0.0.1", protocols=protocols, **self.options)

    def syncing(self):
        ids = sorted(peer.member_id for peer in self.joined.peers)
        numbers = range(self.stage.topics["orders"].partition_count)
        shares = [(each, assignment(numbers[n :: len(ids)])) for n, each in enumerate(ids)]
        return SyncClassic(self.sender, tuple(shares))

    def beating(self):
        return ClassicHeartbeat(self.sender)

    def committing(self, offsets, **bookmark):
        pairs = [
            (self.stage.partition(n), CommittedOffset(at, **bookmark)) for n, at in offsets.items()
        ]
        return CommitClassic(self.sender, tuple(pairs))

    def commit(self, offsets, **bookmark):
        return self.stage.ask(self.committing(offsets, **bookmark))

    def rejoin(self):
        self._next, self._not_before, self.share, self.poll = self.joining, 0, None, None

    def leave(self):
        self.alive = False
        return self.stage.ask(LeaveClassic(self.group, ((self.member_id, self.instance),)))

    def step(self):
        if not self.alive or self.error or not self.stage.term:
            return False
        if self.poll and self.poll.result is not None:
            result, self.poll = self.poll.result, None
            self._hear(result)
            return True
        withheld = self._next == self.syncing and not self.syncs
        if self.poll is None and self.stage.now >= self._not_before and not withheld:
            self.poll = self.stage.submit(self._next(), run=False)
            return True
        return False

    def _hear(self, result):
        match result:
            case IdOffered() | Waiting():
                self.member_id = result.member_id
            case Joined():
                self.member_id, self.joined = result.member_id, result
                self._next = self.syncing if self.syncs else self.beating
            case SyncResult():
                self.share, self._next = result.assignment, self.beating
                self.history.append((self.generation, self.numbers))
            case Rebalancing() if self.rejoins:
                self.rejoin()
            case PartitionsLost() if self.rejoins:
                self.member_id = self.joined = None
                self.rejoin()
            case Error() if not (result.retriable or isinstance(result, Rebalancing)):
                self.error = result
            case _:
                self._not_before = self.stage.now + HEARTBEAT_SECONDS


def settled(stage, count=1, **options):
    """That many new members, once the group is stable with them."""
    clients = [Client(stage, **options).start() for _ in range(count)]
    stage.wait(1)
    return clients
