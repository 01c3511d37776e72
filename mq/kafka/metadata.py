"""Metadata, from the node's view. Each topic's partitions are encoded once, until they change.

Only live nodes with a Kafka address are brokers, and for a while a coordinator that has died. A
partition whose leader is none has no leader as far as Kafka clients can tell.
"""

import logging
import struct
import time
from collections.abc import Sequence

from kio.schema.errors import ErrorCode
from kio.schema.metadata.v8 import MetadataRequest

from mq.auth.authorizer import Rights
from mq.kafka.authorized_operations import NOT_ASKED, authorized_operations
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.protocol.errors import InvalidConfig
from mq.protocol.metadata import MetadataDelta, Node, Partition, Topic, is_internal
from mq.protocol.settings import check_topic_name
from mq.transport.address import Address

logger = logging.getLogger(__name__)

_INT16, _INT32 = struct.Struct(">h"), struct.Struct(">i")
_NO_LEADER = -1

# The first versions with each field.
_RACK = _CONTROLLER = _IS_INTERNAL = 1
_CLUSTER_ID = 2
_THROTTLE = 3
_OFFLINE_REPLICAS = 5
_LISTENER_NOT_FOUND = 6
_LEADER_EPOCH = 7
_OPERATIONS = 8

_FORMER_COORDINATOR_SECONDS = 10.0
"""A former coordinator stays listed for so long, even if it is dead. librdkafka 2.16 looks for a
group's new coordinator only while the old one is listed: else a transaction's offsets hang."""

_PARTITIONS_PER_TURN = 5000
_SHARED_BYTES = 4096
"""A topic's partitions are sent from the cache from this size on. Smaller ones are copied."""


class MetadataHandler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._view = broker.view
        self._brokers: dict[int, Node] = {}
        self._without_listener: set[int] = set()
        self._coordinator = self._view.coordinator
        self._listed_until: dict[int, float] = {}
        self._encoded: dict[int, dict[int, bytes]] = {}
        """The partitions of each topic, by its id and then by version."""

        broker.on_change(self._on_change)

    def _on_change(self, change: MetadataDelta) -> None:
        if self._coordinator != self._view.coordinator:
            self._listed_until[self._coordinator] = time.monotonic() + _FORMER_COORDINATOR_SECONDS
            self._coordinator = self._view.coordinator
        if change.base is None or change.nodes or change.removed_nodes:
            self._encoded.clear()
            self._update_brokers()
        for topic_id in (*change.deleted_topics, *(each.id.topic_id for each in change.partitions)):
            self._encoded.pop(topic_id, None)

    def _update_brokers(self) -> None:
        alive = [node for _, node in sorted(self._view.nodes.items()) if node.alive]
        self._brokers = {node.id: node for node in alive if node.kafka_address}
        without = {node.id for node in alive if not node.kafka_address}
        for node_id in sorted(without - self._without_listener):
            logger.warning(
                "Node %d has no Kafka listener, so Kafka clients cannot use the partitions that it "
                "leads, nor groups and transactions while it is the coordinator. "
                "Set kafka_listen on every node.",
                node_id,
            )
        self._without_listener = without

    async def serve(self, call: ApiCall, request: MetadataRequest) -> None:
        version = call.version
        await self._prepare(self._names(call, request), version)
        rights, names = self._broker.rights(call), self._names(call, request)
        parts: list[bytes | bytearray] = []
        written = self._cluster(version) + _INT32.pack(len(names))
        async for name in call.pacer.over(names):
            code = self._code_for(name, rights)
            written += _INT16.pack(code) + _string(name)
            if version >= _IS_INTERNAL:
                written.append(not code and is_internal(name))
            partitions = bytes(4) if code else self._partitions(self._broker.topic(name), version)
            if len(partitions) < _SHARED_BYTES:
                written += partitions
            else:
                parts += written, partitions
                written = bytearray()
            if version >= _OPERATIONS:
                asked = request.include_topic_authorized_operations and not code
                written += _INT32.pack(
                    authorized_operations(rights, "topic", name) if asked else NOT_ASKED
                )
        if version >= _OPERATIONS:
            asked = request.include_cluster_authorized_operations
            written += _INT32.pack(authorized_operations(rights, "cluster") if asked else NOT_ASKED)
        call.reply(*parts, written)

    def _names(self, call: ApiCall, request: MetadataRequest) -> list[str]:
        if request.topics is None or (call.version == 0 and not request.topics):
            rights = self._broker.rights(call)
            return sorted(name for name in self._view.topic_ids if rights.sees("topic", name))
        return list(dict.fromkeys(topic.name for topic in request.topics))

    async def _prepare(self, names: Sequence[str], version: int) -> None:
        """Fill the cache, and let others be served in between."""
        encoded = 0
        for name in names:
            topic_id = self._view.topic_ids.get(name)
            if topic_id is not None and version not in self._encoded.get(topic_id, ()):
                topic = self._view.topics[topic_id]
                self._partitions(topic, version)
                if (encoded := encoded + topic.partition_count) >= _PARTITIONS_PER_TURN:
                    encoded = 0
                    await self._broker.loop.sleep(0)

    def _code_for(self, name: str, rights: Rights) -> ErrorCode:
        if not rights.sees("topic", name):
            return ErrorCode.topic_authorization_failed
        if name in self._view.topic_ids:
            return ErrorCode.none
        try:
            check_topic_name(name)
        except InvalidConfig:
            return ErrorCode.invalid_topic_exception
        return ErrorCode.unknown_topic_or_partition

    def _listed(self) -> list[Node]:
        now, nodes = time.monotonic(), self._view.nodes
        former = (each for each, until in self._listed_until.items() if now < until)
        # A coordinator that stops cleanly counts as dead just before its successor takes over.
        recent = map(nodes.get, (*former, self._coordinator))
        lingering = {node.id: node for node in recent if node and node.kafka_address}
        return list((self._brokers | lingering).values())

    def _cluster(self, version: int) -> bytearray:
        listed = self._listed()
        written = bytearray(4 if version >= _THROTTLE else 0) + _INT32.pack(len(listed))
        for node in listed:
            assert node.kafka_address
            host, port = Address.parse(node.kafka_address)
            written += _INT32.pack(node.id) + _string(host) + _INT32.pack(port)
            if version >= _RACK:
                written += _string(node.rack)
        if version >= _CLUSTER_ID:
            written += _string(self._view.cluster_id)
        if version >= _CONTROLLER:
            # Any node passes changes on to the coordinator, so this one can stand in.
            active = self._view.coordinator
            written += _INT32.pack(active if active in self._brokers else self._broker.node_id)
        return written

    def _partitions(self, topic: Topic, version: int) -> bytes:
        by_version = self._encoded.setdefault(topic.id, {})
        if version not in by_version:
            states = self._view.partitions_of(topic)
            encoded = b"".join([self._partition(state, version) for state in states])
            by_version[version] = _INT32.pack(len(states)) + encoded
        return by_version[version]

    def _partition(self, state: Partition, version: int) -> bytes:
        code, leader = ErrorCode.none, state.leader
        if leader not in self._brokers:
            is_unlisted = leader in self._without_listener and version >= _LISTENER_NOT_FOUND
            code = ErrorCode.listener_not_found if is_unlisted else ErrorCode.leader_not_available
            leader = _NO_LEADER
        numbers = [state.id.number, leader]
        if version >= _LEADER_EPOCH:
            numbers.append(state.leader_epoch)
        numbers += len(state.replicas), *state.replicas, len(state.isr), *state.isr
        if version >= _OFFLINE_REPLICAS:
            offline = [node_id for node_id in state.replicas if node_id not in self._brokers]
            numbers += len(offline), *offline
        return struct.pack(f">h{len(numbers)}i", code, *numbers)


def _string(text: str | None) -> bytes:
    if text is None:
        return _INT16.pack(-1)
    encoded = text.encode()
    return _INT16.pack(len(encoded)) + encoded
