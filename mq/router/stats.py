"""Answers `GetRouterStats`, at a cost that does not grow with the partitions."""

from collections.abc import Sequence

import msgspec

from mq.process.ring_port import RingPort
from mq.process.supervision import RouterSpec
from mq.process.usage import own_usage, usage_of
from mq.protocol.stats import KafkaCounts, RingFill, RouterStats
from mq.ring.memory import RingMemory
from mq.router.clients import Clients
from mq.router.metadata import RouterMetadata


class Stats:
    def __init__(
        self,
        spec: RouterSpec,
        directory: RouterMetadata,
        shards: Sequence[RingPort],
        clients: Clients,
    ) -> None:
        self.node_epoch: int | None = None
        self._node_id = spec.node_id
        self._kafka_pid = spec.kafka_pid
        self._directory = directory
        self._clients = clients
        self._rings = [
            (RingMemory(pair.requests.memory), RingMemory(pair.replies.memory), shard.writer)
            for pair, shard in zip(spec.rings, shards, strict=True)
        ]

    def answer(self, kafka_counts: KafkaCounts | None) -> bytes:
        view = self._directory.view
        node = view.nodes.get(self._node_id)
        stats = RouterStats(
            self._node_id,
            self.node_epoch,
            alive=node is not None and node.alive,
            revision=view.revision,
            usage=own_usage(),
            rings=tuple(
                RingFill(requests.fill(), replies.fill(), writer.backlog_bytes)
                for requests, replies, writer in self._rings
            ),
            errors=dict(self._clients.refusals),
            cluster=self._directory.tally.counts(),
            kafka_usage=usage_of(self._kafka_pid) if self._kafka_pid else None,
            kafka_counts=kafka_counts,
            short_of_files=self._clients.are_too_many,
        )
        return msgspec.json.encode(stats)
