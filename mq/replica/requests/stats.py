"""The requests by which a shard is monitored: `GetShardStats` and `MeasureBacklogs`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec

from mq.log import IoPool, JobResult, LogDamaged, TimestampLookup
from mq.process.usage import own_usage
from mq.protocol.errors import Busy
from mq.protocol.stats import (
    Backlog,
    FaultyReplica,
    MeasureBacklogs,
    ShardStats,
    TopicStats,
    Traffic,
)
from mq.replica.context import ShardContext
from mq.replica.effects import Caller
from mq.replica.partition import HostedReplicas

_STEPS_PER_TURN = 256
_MAX_CALLERS = 32
_MAX_CAUSES = 20
_NO_TRAFFIC = Traffic()
_MAX_MEASURING = 2
"""Measurements share the threads of cold reads, and must leave some to consumers."""


class StatsRequests:
    """Goes over the replicas a slice at a time, between other work."""

    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._callers: list[Caller] = []
        """They share the count that is under way."""

    def receive(self, caller: Caller) -> None:
        if len(self._callers) >= _MAX_CALLERS:
            raise Busy(f"Too many clients watch node {self._context.me.node}.")
        self._callers.append(caller)
        if len(self._callers) == 1:
            self._proceed(self._count())

    def _proceed(self, steps: Iterator[None]) -> None:
        if len(list(islice(steps, _STEPS_PER_TURN))) == _STEPS_PER_TURN:
            # By way of a job, whose callback comes in a later turn of the loop.
            self._context.threads.submit(
                lambda: None, lambda _: self._proceed(steps), IoPool.UPKEEP
            )

    def _count(self) -> Iterator[None]:
        """Yields after each replica and partition, and ends with the replies."""
        context, metrics = self._context, self._context.metrics
        topics: defaultdict[int, TopicStats] = defaultdict(lambda: TopicStats(0, {}))
        replicas = self._replicas.held()
        leaders = under_replicated = 0
        faults: list[FaultyReplica] = []
        for replica in replicas:
            state = replica.state
            topics[state.id.topic_id].size_bytes += replica.log.size_bytes if replica.log else 0
            if (error := replica.fault) and (topic := context.view.topics.get(state.id.topic_id)):
                cause = str(error) if len(faults) < _MAX_CAUSES else ""
                damaged = isinstance(error, LogDamaged)
                faults.append(FaultyReplica(topic.name, state.id.number, damaged, cause))
            if replica.leader:
                leaders += 1
                under_replicated += len(state.isr) + len(state.catching_up) < len(state.replicas)
            yield
        # These are taken together, so a topic that is deleted meanwhile counts exactly once.
        total, counted = Traffic(), metrics.traffic.copy()
        total.add(metrics.of_deleted_topics)
        for topic_id, partitions in counted.items():
            for number, traffic in partitions.copy().items():
                if traffic != _NO_TRAFFIC:
                    topics[topic_id].partitions[number] = traffic
                    total.add(traffic)
                yield
        named: dict[str, TopicStats] = {}
        for topic_id, of_topic in topics.items():
            if topic := context.view.topics.get(topic_id):
                named[topic.name] = of_topic
            yield
        stats = ShardStats(
            node_epoch=context.node_epoch,
            started=context.started,
            usage=own_usage(),
            traffic=total,
            replication_bytes_in=metrics.replication_bytes_in,
            replication_bytes_out=metrics.replication_bytes_out,
            produce_latencies=metrics.produce_latencies,
            fetch_latencies=metrics.fetch_latencies,
            errors=metrics.errors,
            replicas=len(replicas),
            leaders=leaders,
            under_replicated=under_replicated,
            faulty_replicas=len(faults),
            disk_free_bytes=context.storage.free_bytes,
            disk_full=context.storage.full,
            topics=named,
            faults=tuple(faults),
            short_of_files=context.storage.short_of_files,
        )
        body = msgspec.json.encode(stats)
        for caller in self._callers:
            context.reply(caller, body)
        self._callers.clear()


class BacklogRequests:
    """Measures how many records lie beyond a consumer's offset, and how old the first is."""

    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._measuring = 0

    def receive(self, caller: Caller, request: MeasureBacklogs) -> None:
        if self._measuring >= _MAX_MEASURING:
            raise Busy(f"Node {self._context.me.node} is measuring lag for others.")
        sizes: list[int | None] = []
        lookups: list[TimestampLookup | None] = []
        for partition, offset in request.places:
            size = lookup = None
            if (leader := self._replicas.leader(partition)) and leader.knows_its_end:
                first = max(offset, leader.log.start_offset)
                if size := max(leader.log.high_watermark - first, 0):
                    lookup = leader.log.plan_timestamp_lookup(first)
            sizes.append(size)
            lookups.append(lookup)

        def reply(result: JobResult[list[int | None]]) -> None:
            self._measuring -= 1
            for lookup in filter(None, lookups):
                lookup.close()
            found = zip(sizes, result.result(), strict=True)
            body = msgspec.json.encode([None if n is None else Backlog(n, at) for n, at in found])
            self._context.reply(caller, body)

        self._measuring += 1
        self._context.threads.submit(lambda: [d.run() if d else None for d in lookups], reply)
