"""What each child of a node is started with: its spec, descriptors, rings and cores."""

import os
import secrets
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any

from mq.coordinator.store.location import SqliteLocation
from mq.machine.cpu_list import Cpus
from mq.node.children import AwakeClock, Child
from mq.node.config import NodeConfig
from mq.node.cores import CorePlan
from mq.node.folder import STORE_FILE, DataFolder
from mq.node.listeners import Listeners
from mq.process.supervision import (
    RING_BYTES,
    ChildSpec,
    CoordinatorSpec,
    ExporterSpec,
    FromChild,
    KafkaSpec,
    RingPair,
    RouterSpec,
    SendfilePair,
    ShardSpec,
    TlsFiles,
)
from mq.protocol.membership import NodeIdentity, Register
from mq.ring import create_ring
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop

Receive = Callable[[FromChild], object]


class Launcher:
    def __init__(
        self, config: NodeConfig, folder: DataFolder, listeners: Listeners, cores: CorePlan
    ) -> None:
        self.loop = Loop()
        self.clock = AwakeClock()
        self.key = read_cluster_key(config.key_file)
        self._config = config
        self._folder = folder
        self._listeners = listeners
        self._cores = cores
        self._children: list[Child] = []
        store = config.store or SqliteLocation(folder.path / STORE_FILE)
        if isinstance(store, SqliteLocation):
            store = SqliteLocation(store.path.absolute())
        self.store = str(store)
        self.serves_metrics = listeners.metrics_fd is not None

    def registration(self, *, may_be_clean: bool) -> Register:
        record = self._folder.record
        clean_stop = record.clean_stop if may_be_clean else None
        kafka = self._listeners.kafka
        return Register(
            NodeIdentity(
                record.node_id, record.folder_id, record.incarnation, secrets.randbits(53)
            ),
            cluster_id=record.cluster_id,
            highest_revision=record.highest_revision,
            clean_epoch=clean_stop.node_epoch if clean_stop else None,
            address=str(self._listeners.router.advertised),
            coordinator_address=str(self._listeners.coordinator.advertised),
            shard_addresses=tuple(str(shard.advertised) for shard in self._listeners.shards),
            rack=self._config.rack,
            term_id=record.term_id,
            rebooted=self._folder.rebooted,
            kafka_address=str(kafka.advertised) if kafka else None,
            expects_peers=self._config.expects_peers,
            settled_revision=record.settled_revision,
        )

    def coordinator(self, receive: Receive) -> Child:
        child = Child("the coordinator", self.loop, self.clock, receive, started_at_revision=0)
        config, record = self._config, self._folder.record
        spec = CoordinatorSpec(
            **self._common_spec(child, self._listeners.coordinator.fd),
            store=self.store,
            store_credentials=config.store_credentials,
            address=str(self._listeners.coordinator.advertised),
            folder_id=record.folder_id,
            cluster_id=record.cluster_id,
            highest_revision=record.highest_revision,
            term_id=record.term_id,
        )
        return self._spawn(child, "mq.coordinator", spec, (), self._cores.node)

    def fronts_and_shards(self, receive: Receive) -> tuple[list[Child], list[Child]]:
        """The fronts are the router and any Kafka listener. The rings vanish with them all."""
        with ExitStack() as own_copies:
            pairs = tuple(_create_pair(own_copies) for _ in self._cores.shards)
            ends = [_create_sendfile_pairs(own_copies) for _ in pairs if self._listeners.kafka]
            for_shards, for_kafka = zip(*ends, strict=True) if ends else ((), ())
            shards = [
                self._shard(number, pair, kafka_pair, receive)
                for number, (pair, kafka_pair) in enumerate(zip_longest(pairs, for_shards))
            ]
            kafka = self._kafka(for_kafka, receive) if for_kafka else None
            router = self._router(pairs, kafka, receive)
            return [router, kafka] if kafka else [router], shards

    def exporter(self) -> Child:
        child = Child("the exporter", self.loop, self.clock, lambda _: None, started_at_revision=0)
        assert self._listeners.metrics_fd is not None
        spec = ExporterSpec(
            **self._common_spec(child, self._listeners.metrics_fd),
            router_address=str(self._listeners.local_router),
            reserve_bytes=self._config.disk_reserve,
        )
        return self._spawn(child, "mq.exporter", spec, (), self._cores.node)

    def alive(self) -> list[Child]:
        self._children = [child for child in self._children if not child.gone]
        return self._children

    def kill_all(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.reap()

    def _router(self, pairs: tuple[RingPair, ...], kafka: Child | None, receive: Receive) -> Child:
        child = Child("the router", self.loop, self.clock, receive, started_at_revision=1)
        spec = RouterSpec(
            **self._common_spec(child, self._listeners.router.fd),
            rings=pairs,
            loop_cpus=self._cores.router.loop,
            io_threads=self._cores.router_io_threads,
            kafka_pid=kafka.pid if kafka else None,
        )
        return self._spawn(child, "mq.router", spec, pairs, self._cores.router.helpers)

    def _kafka(self, pairs: tuple[SendfilePair, ...], receive: Receive) -> Child:
        child = Child("the Kafka listener", self.loop, self.clock, receive, started_at_revision=1)
        assert self._listeners.kafka
        assert self._cores.kafka
        spec = KafkaSpec(
            **self._common_spec(child, self._listeners.kafka.fd),
            rings=pairs,
            loop_cpus=self._cores.kafka.loop,
            tls=_tls_files(self._config),
            leader_acks=self._config.kafka_leader_acks,
        )
        return self._spawn(child, "mq.kafka", spec, pairs, self._cores.kafka.helpers)

    def _shard(
        self, number: int, pair: RingPair, kafka_pair: SendfilePair | None, receive: Receive
    ) -> Child:
        child = Child(f"shard {number}", self.loop, self.clock, receive, started_at_revision=1)
        spec = ShardSpec(
            **self._common_spec(child, self._listeners.shards[number].fd),
            number=number,
            loop_cpus=self._cores.shards[number].loop,
            rings=pair,
            kafka_rings=kafka_pair,
            hot_tail_bytes=self._config.hot_tail // len(self._cores.shards),
            reserve_bytes=self._config.disk_reserve,
            shm_limit_bytes=self._config.shm_limit,
            replica_lag_seconds=self._config.replica_lag / 1000,
        )
        pairs = filter(None, (pair, kafka_pair))
        return self._spawn(child, "mq.shard", spec, pairs, self._cores.shards[number].helpers)

    def _common_spec(self, child: Child, listener_fd: int) -> dict[str, Any]:
        """The fields of `ChildSpec`."""
        return {
            "node_id": self._folder.record.node_id,
            "supervisor_pid": os.getpid(),
            "pipe_fd": child.pipe_fd,
            "listener_fd": listener_fd,
            "key_file": _absolute(self._config.key_file),
            "log_level": self._config.log_level,
            "log_format": self._config.log_format,
        }

    def _spawn(
        self, child: Child, module: str, spec: ChildSpec, pairs: Iterable[RingPair], cpus: Cpus
    ) -> Child:
        ring_fds = [fd for pair in pairs for fd in pair.fds]
        child.spawn(module, spec, self._folder.path, [self._folder.lock_fd, *ring_fds], cpus)
        self._children.append(child)
        return child


def _create_pair(cleanup: ExitStack) -> RingPair:
    rings = []
    for _ in ("requests", "replies"):
        rings.append(ring := create_ring(RING_BYTES))
        cleanup.callback(ring.close)
    return RingPair(*rings)


def _tls_files(config: NodeConfig) -> TlsFiles | None:
    if not (cert_file := _absolute(config.kafka_cert_file)):
        return None
    return TlsFiles(cert_file, _absolute(config.kafka_key_file), _absolute(config.kafka_ca_file))


def _create_sendfile_pairs(cleanup: ExitStack) -> tuple[SendfilePair, ...]:
    rings = _create_pair(cleanup)
    ends = map(cleanup.enter_context, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    return tuple(SendfilePair(rings.requests, rings.replies, end.fileno()) for end in ends)


def _absolute(path: Path | None) -> str | None:
    return str(path.absolute()) if path else None
