"""The shell of a shard: it feeds the replicas their events and carries out their effects."""

import time
from pathlib import Path

from mq.cluster import envelope
from mq.cluster.child import SupervisorLink
from mq.cluster.envelope import Envelope
from mq.cluster.ring_port import RingPort
from mq.cluster.supervision import PARTITIONS_FOLDER, Reports, ShardSpec
from mq.log import LocalDisk, Storage, StorageLimits, ThreadWorkers
from mq.protocol.replication import Report, ShardId
from mq.protocol.wire import decode_header
from mq.replica.effects import AnswerFetch, AnswerPull, Disconnect, Effect, Reply, SendPull
from mq.replica.host import TICK_SECONDS, ReplicaHost
from mq.shard.answers import Answers
from mq.shard.peers import Peers
from mq.transport.loop import Loop


class Shard:
    def __init__(self, spec: ShardSpec) -> None:
        loop = self._loop = Loop()
        workers = self._workers = ThreadWorkers()
        limits = StorageLimits(hot_tail_bytes=spec.hot_tail_bytes, reserve_bytes=spec.reserve_bytes)
        host = self._host = ReplicaHost(
            ShardId(spec.node_id, spec.number),
            time,
            lambda listener: Storage(
                LocalDisk(), workers, Path(PARTITIONS_FOLDER).absolute(), limits, listener
            ),
            workers,
            spec.replica_lag_seconds,
        )
        self._router = RingPort(loop, spec.rings.requests, spec.rings.replies, self._serve)
        self._peers = Peers(loop, spec.listener_fd, host)
        self._answers = Answers(self._router.writer, self._peers, workers)
        self._supervisor = SupervisorLink(loop, spec, host.update)
        loop.watch(workers.fileno(), workers.run_callbacks)
        loop.every(TICK_SECONDS, host.tick)

    def run(self) -> bool:
        """Serve until told to stop. True if everything written is then durable."""
        while self._supervisor.running:
            self._loop.turn()
            self._end_turn()
        self._host.stop()
        self._router.drain()
        self._end_turn()
        durable = self._host.close()
        self._workers.close()
        return durable

    def _serve(self, request: Envelope) -> None:
        self._host.request(request.client, decode_header(request.header), request.body)

    def _end_turn(self) -> None:
        while (effects := self._host.end_turn()) or self._answers.can_proceed:
            self._carry_out(effects)
            self._answers.proceed()
        self._supervisor.settled(self._host.settled_revision)

    def _carry_out(self, effects: list[Effect]) -> None:
        reports: list[Report] = []
        for effect in effects:
            match effect:
                case Reply(client, header, body):
                    self._router.writer.send(envelope.opening(client, header), body)
                case AnswerFetch():
                    self._answers.to_consumer(effect)
                case AnswerPull():
                    self._answers.to_follower(effect)
                case SendPull(leader, address, message):
                    self._peers.pull(leader, address, message)
                case Disconnect(leader):
                    self._peers.disconnect(leader)
                case _:
                    reports.append(effect)
        if reports:
            self._supervisor.send(Reports(tuple(reports)))
