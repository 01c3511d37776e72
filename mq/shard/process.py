"""The shell of a shard: it gives `ReplicaHost` its events, and carries out the effects."""

import resource
import time
from pathlib import Path

from mq.log import LocalDisk, LocalIoThreads, Storage, StorageLimits
from mq.log.io.disk import MAX_PIPES
from mq.process.child import SupervisorLink
from mq.process.supervision import PARTITIONS_FOLDER, ReplicaReports, ShardSpec, Update
from mq.protocol.replication import Report, ShardId
from mq.protocol.sendfile import MAX_SHARED_FILES
from mq.replica.effects import (
    Disconnect,
    Effect,
    IssueTicket,
    SendFetchResponse,
    SendPeerRequest,
    SendPeerResponse,
)
from mq.replica.host import TICK_SECONDS, ReplicaHost
from mq.shard.peers import Peers
from mq.shard.ports.kafka import KafkaPort
from mq.shard.ports.replies import send_replies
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
        # The limit on open files is divided up below. What remains is for rings, peers and the
        # files that I/O threads have open. Those shared with the Kafka listener count as read
        # files too, and against the listener's own limit.
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limits = StorageLimits(
            hot_tail_bytes=spec.hot_tail_bytes,
            reserve_bytes=spec.reserve_bytes,
            ballast_bytes=_BALLAST_BYTES,
            max_open_files=min(max_files // 4, StorageLimits.max_open_files),
            max_read_files=max_files // 8,
        )
        host = self._host = ReplicaHost(
            ShardId(spec.node_id, spec.number),
            time,
            lambda listener: Storage(
                LocalDisk(min(max_files // 16, MAX_PIPES)),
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
            max_shared = min(max_files // 16, MAX_SHARED_FILES)
            KafkaPort(loop, spec.kafka_rings, self._ports, host, max_shared)
        self._shm = ShmAcceptor(loop, spec.shm_limit_bytes, max_files // 8, self._ports, host)
        self._peers = Peers(loop, spec.listener_fd, host, read_cluster_key(spec.key_file))
        self._supervisor = SupervisorLink(loop, spec, self._update)
        self._settled_revision = 0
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
        self._loop.finish_turn()
        durable = self._host.close()
        self._threads.close()
        return durable

    def _update(self, update: Update) -> None:
        self._host.update(update)
        if update.change.principals or update.change.base is None:
            self._shm.drop_revoked()

    def _end_turn(self) -> None:
        host, ports = self._host, self._ports
        while (effects := host.end_turn()) or (ports.pending and ports.can_proceed):
            self._carry_out(effects)
            if ports.pending:
                ports.proceed()
        self._supervisor.disk_full = host.storage.space.full
        if host.settled_revision != self._settled_revision:
            self._settled_revision = host.settled_revision
            self._supervisor.settled(host.settled_revision)

    def _carry_out(self, effects: list[Effect]) -> None:
        reports: list[Report] = []
        for effect in send_replies(effects, self._ports.by_key):
            match effect:
                case SendFetchResponse():
                    self._ports.queue_response(effect)
                case SendPeerResponse():
                    send_to_peer(effect, self._peers, self._threads)
                case IssueTicket():
                    self._carry_out([self._shm.issue(effect)])
                case SendPeerRequest(peer, address, message):
                    self._peers.send_request(peer, address, message)
                case Disconnect(peer):
                    self._peers.disconnect(peer)
                case _:
                    reports.append(effect)
        if reports:
            self._supervisor.send(ReplicaReports(tuple(reports)))
