"""The shell of a shard: it feeds the replicas their events and carries out their effects."""

import time
from pathlib import Path

from mq.log import LocalDisk, LocalIoThreads, Storage, StorageLimits
from mq.process.child import SupervisorLink
from mq.process.supervision import PARTITIONS_FOLDER, ReplicaReports, ShardSpec, Update
from mq.protocol.replication import Report, ShardId
from mq.replica.effects import (
    Disconnect,
    Effect,
    IssueTicket,
    Reply,
    SendFetchResponse,
    SendPeerRequest,
    SendPeerResponse,
)
from mq.replica.host import TICK_SECONDS, ReplicaHost
from mq.shard.descriptors import DescriptorBudget
from mq.shard.peers import Peers
from mq.shard.ports.kafka import KafkaPort
from mq.shard.ports.router import RouterPort
from mq.shard.ports.table import PortTable
from mq.shard.response_queue import send_to_peer
from mq.shard.shm.acceptor import ShmAcceptor
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop

_BALLAST_BYTES = 1 << 20


class Shard:
    def __init__(self, spec: ShardSpec) -> None:
        loop = self._loop = Loop()
        threads = self._threads = LocalIoThreads()
        descriptors = DescriptorBudget.of_this_process()
        limits = StorageLimits(
            hot_tail_bytes=spec.hot_tail_bytes,
            reserve_bytes=spec.reserve_bytes,
            ballast_bytes=_BALLAST_BYTES,
            max_open_files=descriptors.cached,
            max_read_files=descriptors.reading,
        )
        host = self._host = ReplicaHost(
            ShardId(spec.node_id, spec.number),
            time,
            lambda listener: Storage(
                LocalDisk(descriptors.pipes),
                threads,
                Path(PARTITIONS_FOLDER).absolute(),
                limits,
                listener,
            ),
            threads,
            spec.replica_lag_seconds,
            secured=spec.key_file is not None,
        )
        self._ports = PortTable(threads)
        RouterPort(loop, spec.rings, self._ports, host)
        if spec.kafka_rings:
            KafkaPort(loop, spec.kafka_rings, self._ports, host, descriptors.shared)
        self._shm = ShmAcceptor(loop, spec.shm_limit_bytes, descriptors.clients, self._ports, host)
        self._peers = Peers(loop, spec.listener_fd, host, read_cluster_key(spec.key_file))
        self._supervisor = SupervisorLink(loop, spec, self._update)
        loop.watch(threads.fileno(), threads.run_callbacks)
        loop.every(TICK_SECONDS, host.tick)

    def run(self) -> bool:
        """Serve until told to stop. True if everything written is then durable."""
        while self._supervisor.running:
            self._loop.turn()
            self._end_turn()
        self._host.stop()
        self._ports.drain()
        self._end_turn()
        durable = self._host.close()
        self._threads.close()
        return durable

    def _update(self, update: Update) -> None:
        self._host.update(update)
        if update.change.principals or update.change.base is None:
            self._shm.drop_revoked()

    def _end_turn(self) -> None:
        while (effects := self._host.end_turn()) or self._ports.can_proceed:
            self._carry_out(effects)
            self._ports.proceed()
        self._supervisor.disk_full = self._host.storage.full
        self._supervisor.settled(self._host.settled_revision)

    def _carry_out(self, effects: list[Effect]) -> None:
        reports: list[Report] = []
        for effect in effects:
            match effect:
                case Reply():
                    self._ports.reply(effect)
                case SendFetchResponse():
                    self._ports.queue_response(effect)
                case SendPeerResponse():
                    send_to_peer(effect, self._peers, self._threads)
                case IssueTicket():
                    self._shm.issue(effect)
                case SendPeerRequest(leader, address, message):
                    self._peers.send_request(leader, address, message)
                case Disconnect(leader):
                    self._peers.disconnect(leader)
                case _:
                    reports.append(effect)
        if reports:
            self._supervisor.send(ReplicaReports(tuple(reports)))
