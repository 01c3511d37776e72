"""Answers `GetShardStats`. It goes over the replicas a slice at a time, between other work."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec

from mq.log import IoPool, LogDamaged
from mq.process.usage import own_usage
from mq.protocol.errors import Busy
from mq.protocol.stats import FaultyReplica, ShardStats, TopicStats, Traffic
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, Reply
from mq.replica.replicas import HostedReplicas

_STEPS_PER_TURN = 256
_MAX_CALLERS = 32
_MAX_CAUSES = 20
_NO_TRAFFIC = Traffic()


class StatsRequests:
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
            context.effects.append(Reply(caller.client, caller.header.reply(len(body)), body))
        self._callers.clear()
