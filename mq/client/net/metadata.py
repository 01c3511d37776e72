"""A client's cached metadata: where partitions are led, and when to request it again."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from mq.client.net.requests import Backoff, ReplyOrError, Requests
from mq.protocol import wire
from mq.protocol.control import GetMetadata, Metadata, NodeInfo, TopicInfo
from mq.protocol.errors import Error, Unauthorized, Unavailable, UnknownTopic
from mq.protocol.principals import draw_producer_id, id_space_of
from mq.protocol.wire import Kind
from mq.transport.address import Address

_MAX_AGE_SECONDS = 3.0
"""Metadata is requested this often even if nothing suggests a change."""

_BACKOFF_RESET_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0
_NODES_ASKED = 3
"""Several, because one that is cut off from the rest replies with stale metadata."""

EVERY_TOPIC = "*"
"""To watch this is to watch them all. No topic can have the name."""


class Destination(NamedTuple):
    """One process in one life of a node. When it changes, what was sent there is lost."""

    address: Address
    node_epoch: int
    route: int
    coordinator_epoch: int = 0
    """For a coordinator, which can be restarted within its node's epoch."""


class PartitionLeader(NamedTuple):
    shard: Destination
    epoch: int


class MetadataCache:
    """Keeps the metadata of the watched topics current, without I/O.

    The session calls `connected` for each new connection, and `poll` at `poll_at`. Code that
    suspects stale metadata calls `request_update`. Code that needs metadata from after this moment
    calls `refresh`, and waits for `has_refreshed`.
    """

    def __init__(self, requests: Requests, servers: Sequence[Address], random: Random) -> None:
        self.latest: Metadata | None = None
        self.nodes: dict[int, NodeInfo] = {}
        self.topics: dict[str, TopicInfo] = {}
        self.version = 0
        """Rises whenever anything here changes."""

        self.refusal: Error | None = None
        """Why the latest reply held no metadata."""

        self.poll_at = -math.inf
        self._requests = requests
        self._servers = servers
        self._random = random
        self._candidates = deque(random.sample(servers, len(servers)))
        self._watched: Counter[str] = Counter()
        self._advertised: dict[int, Address] = {}
        self._reached: dict[int, Address] = {}
        """The address at which each node has replied, if it has."""

        self._in_flight: set[Address] = set()
        self._backoff = Backoff()
        self._polled_at, self._next_gap = -math.inf, 0.0
        self._last_sent = self._first_wanted = self._last_adopted = 0
        """Requests are numbered. These are the last one sent, the first whose reply will do for
        the latest `refresh`, and the last one whose reply was adopted."""

        self._refresh_began_at = math.inf
        """That of the oldest `refresh` that is unanswered."""

    def watch(self, names: Iterable[str]) -> None:
        """Keep these topics current, from the next `refresh` until as many calls of `unwatch`."""
        self._watched.update(names)

    def unwatch(self, names: Iterable[str]) -> None:
        for name in names:
            self._watched[name] -= 1
            if self._watched[name] <= 0:
                del self._watched[name]

    def add_topic(self, metadata: Metadata) -> TopicInfo | None:
        """Take in the reply about one new topic, unless it needs a `refresh`. Watch it at once.

        Nothing changes for the others, so `version` stays.
        """
        known = self.latest
        if known is None or metadata.revision < known.revision or len(metadata.topics) != 1:
            return None
        (topic,) = metadata.topics
        is_same_cluster = (known.cluster_id, known.nodes) == (metadata.cluster_id, metadata.nodes)
        if not is_same_cluster or topic.name in self.topics:
            return None
        self.latest = replace(known, revision=metadata.revision)
        self.topics[topic.name] = topic
        return topic

    def refresh(self) -> int:
        """Ask at once. The number tells `has_refreshed` to ignore what was asked before."""
        if self._last_adopted >= self._first_wanted:
            self._refresh_began_at = self._requests.now
        self._first_wanted = self._last_sent + 1
        self.poll_at = -math.inf
        self.refusal = None
        return self._first_wanted

    def has_refreshed(self, number: int) -> bool:
        return self._last_adopted >= number

    def request_update(self) -> None:
        """Something suggests that the metadata is stale: ask soon."""
        self.poll_at = min(self.poll_at, self._polled_at + self._next_gap)

    def leader(self, topic: TopicInfo, number: int) -> PartitionLeader | None:
        partition = topic.partitions[number]
        if partition.leader is None or partition.shard is None:
            return None
        shard = self._destination(partition.leader, partition.shard)
        return shard and PartitionLeader(shard, partition.leader_epoch)

    def coordinator(self) -> Destination | None:
        if self.latest is None:
            return None
        process = self._destination(self.latest.coordinator, wire.COORDINATOR)
        return process and process._replace(coordinator_epoch=self.latest.coordinator_epoch)

    def address_of(self, node_id: int) -> Address:
        """For one of `nodes`."""
        return self._reached.get(node_id) or self._advertised[node_id]

    def missing_topic_error(self, name: str) -> Error:
        """Why a topic that was asked for is not here."""
        if self.latest is None or name not in self.latest.denied:
            return unknown_topic(name)
        who = self.latest.principal
        return Unauthorized(
            f"The name {who!r} has no right on topic {name!r}. An administrator can run "
            f"`mq acl add {who} read,write --topic {name}`, or give just one of those."
        )

    def draw_producer_id(self) -> int:
        return draw_producer_id(self.latest.id_space if self.latest else None, self._random)

    def may_produce_as(self, producer_id: int) -> bool:
        return not self.latest or self.latest.id_space in (None, id_space_of(producer_id))

    def outage(self) -> Error | None:
        """The error to give up with if no node is connected, or none will tell anything."""
        if lockout := self._requests.lockout():
            return lockout
        if self._requests.connected and (self.refusal or self._last_adopted >= self._first_wanted):
            return self.refusal
        return Unavailable(
            f"No broker answers at {', '.join(map(str, self._servers))}. Start one with "
            "`mq serve`, or give the right address as `servers`, --servers or $MQ_SERVERS."
        )

    def lasting_outage(self, seconds: float) -> Error | None:
        """The `outage`, if a `refresh` has gone unanswered for this long."""
        is_due = self._requests.now >= self._refresh_began_at + seconds
        return self.outage() if is_due and self._last_adopted < self._first_wanted else None

    def explain(self, topic: TopicInfo, number: int, last_error: Error | None) -> Error:
        """The most telling reason why a partition has not been served."""
        if last_error is not None and not isinstance(last_error, Unavailable):
            return last_error
        if outage := self.outage():
            return outage
        partition = topic.partitions[number]
        subject = f"Partition {number} of topic {topic.name!r}"
        if leader := self.leader(topic, number):
            cause = last_error or "Check it with `mq cluster health`."
            return Unavailable(
                f"{subject} is not served by node {partition.leader} at "
                f"{leader.shard.address}. {cause}"
            )
        nodes = ", ".join(map(str, partition.awaited or partition.replicas))
        return Unavailable(
            f"{subject} has no leader. Bring back node {nodes}, or see `mq cluster health`."
        )

    def connected(self, address: Address) -> None:
        self._send_request(address)

    def poll(self) -> None:
        """Ask a few nodes, and connect to more if too few can be asked. Due at `poll_at`."""
        requests = self._requests
        if requests.now > self._polled_at + _BACKOFF_RESET_SECONDS:
            self._backoff.reset()
        self._polled_at, self._next_gap = requests.now, self._backoff.next()
        self._candidates.rotate()
        free = [a for a in self._candidates if a in requests.connected and a not in self._in_flight]
        for address in free[:_NODES_ASKED]:
            self._send_request(address)
        unopened = [a for a in self._candidates if a not in requests.opened]
        for address in unopened[: max(_NODES_ASKED - len(free), 0)]:
            requests.ready(address)
        for address in requests.refusals.expired(requests.now):
            requests.ready(address)
        awaited = self._last_adopted < self._first_wanted
        if awaited and (lockout := requests.lockout()):
            self.refusal = lockout
        self.poll_at = requests.now + (self._next_gap if awaited else _MAX_AGE_SECONDS)

    def _destination(self, node_id: int, route: int) -> Destination | None:
        if node := self.nodes.get(node_id):
            return Destination(self.address_of(node_id), node.epoch, route)
        return None

    def _send_request(self, address: Address) -> None:
        self._last_sent += 1
        self._in_flight.add(address)
        request = GetMetadata(None if EVERY_TOPIC in self._watched else tuple(self._watched))
        self._requests.send(
            address,
            Kind.CONTROL,
            wire.ROUTER,
            [msgspec.json.encode(request)],
            partial(self._on_reply, address, self._last_sent, request),
            timeout=_TIMEOUT_SECONDS,
        )

    def _on_reply(
        self, address: Address, number: int, request: GetMetadata, reply: ReplyOrError
    ) -> None:
        self._in_flight.discard(address)
        try:
            if isinstance(reply, Error):
                raise reply
            metadata = request.decode_reply(reply)
            advertised = {node.id: Address.parse(node.address) for node in metadata.nodes}
        except Error as error:
            self.refusal = type(error)(str(error))
            return
        known = self.latest
        if known is not None and known.cluster_id != metadata.cluster_id:
            if any(a != address and a in self._requests.connected for a in self._reached.values()):
                return
            known = None  # The cluster was replaced by a new one at the same address.
            self._reached.clear()
        # An older request may have named fewer topics, so its reply would seem to delete some.
        if number < self._first_wanted:
            if self._last_adopted < self._first_wanted:
                self.poll_at = -math.inf
        elif known is None or metadata.revision >= known.revision:
            self._last_adopted = max(self._last_adopted, number)
            self.refusal = None
            self._adopt(self._with_added(metadata, request) if known else metadata, advertised)
        self._note_reached(metadata.answered_by, address)

    def _with_added(self, metadata: Metadata, request: GetMetadata) -> Metadata:
        """A reply says nothing of the topics that were added after its request had left."""
        if request.topics is None:
            return metadata
        unasked = self._watched.keys() - request.topics
        added = (self.topics[name] for name in sorted(unasked) if name in self.topics)
        return replace(metadata, topics=(*metadata.topics, *added))

    def _adopt(self, metadata: Metadata, advertised: dict[int, Address]) -> None:
        known, self.latest = self.latest, metadata
        topics = {topic.name: topic for topic in metadata.topics}
        if known and (known.nodes, self.topics) == (metadata.nodes, topics):
            return
        for node_id, address in self._advertised.items():
            if advertised.get(node_id) != address:  # It has moved, or is removed.
                self._reached.pop(node_id, None)
        for node_id, address in advertised.items():
            if node_id != metadata.answered_by and address not in self._candidates:
                self._candidates.insert(self._random.randint(0, len(self._candidates)), address)
        self._advertised = advertised
        self.nodes = {node.id: node for node in metadata.nodes}
        self.topics = topics
        self.version += 1

    def _note_reached(self, node_id: int, address: Address) -> None:
        """An address that works is kept: the advertised one may be useless from here."""
        if self._reached.get(node_id) not in self._requests.connected:
            others = {other: a for other, a in self._reached.items() if a != address}
            self._reached = others | {node_id: address}
            self.version += 1


def unknown_topic(name: str) -> UnknownTopic:
    return UnknownTopic(f"There is no topic {name!r}. Create it with `mq topic create {name}`.")


def unknown_partition(topic: TopicInfo, number: int) -> UnknownTopic:
    return UnknownTopic(
        f"Topic {topic.name!r} has no partition {number}. "
        f"Use one from 0 to {len(topic.partitions) - 1}."
    )
