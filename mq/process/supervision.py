"""What a supervisor gives its children at launch, and the messages between them afterwards.

A child runs as `python -m mq.<role> <spec as JSON>` in the node's data folder. It exits with 0
only after a `Stop`, and a shard only once everything it wrote is durable.
"""

from msgspec import Struct

from mq.protocol.metadata import MetadataDelta
from mq.protocol.replication import Report
from mq.protocol.stats import KafkaCounts, TurnTimes
from mq.ring import RingFiles

STATUS_INTERVAL = 0.25
"""Seconds between a child's signs of life."""

RING_BYTES = 12 << 20
"""A ring's largest record is about half of it, and a full fetch reply should fit in one."""

PARTITIONS_FOLDER = "partitions"
COORDINATOR_ENDPOINT = "ipc://coordinator.sock"
"""Where a router forwards requests to its node's coordinator, as frames of client, header and
body. Replies come back the same way. The path is relative, as a socket's may not be long."""


class ChildSpec(Struct, frozen=True, kw_only=True):
    node_id: int
    supervisor_pid: int
    pipe_fd: int
    listener_fd: int
    """A listening TCP socket. The supervisor keeps it, so addresses outlive restarts."""

    key_file: str | None = None
    """The cluster key, unless the cluster is open. Only its path: anybody can read a spec."""

    log_level: str
    log_format: str = "text"


class RingPair(Struct, frozen=True):
    requests: RingFiles
    replies: RingFiles

    @property
    def fds(self) -> tuple[int, ...]:
        return (*self.requests.fds, *self.replies.fds)


class SendfilePair(RingPair, frozen=True):
    """The rings between the Kafka listener and a shard."""

    files_fd: int
    """This process's end of the socket pair over which the shard sends file descriptors."""

    @property
    def fds(self) -> tuple[int, ...]:
        return (*super().fds, self.files_fd)


class RouterSpec(ChildSpec, frozen=True):
    rings: tuple[RingPair, ...]
    """One pair for each shard."""

    loop_cpus: frozenset[int]
    io_threads: int
    kafka_pid: int | None
    """The router reports what the Kafka listener takes of the machine."""


class TlsFiles(Struct, frozen=True):
    cert_file: str
    key_file: str | None
    ca_file: str | None


class KafkaSpec(ChildSpec, frozen=True):
    rings: tuple[SendfilePair, ...]
    """One pair for each shard."""

    loop_cpus: frozenset[int]
    tls: TlsFiles | None
    leader_acks: bool
    """Whether `acks=1` waits for the leader alone, and not for the ISR."""


class ShardSpec(ChildSpec, frozen=True):
    number: int
    loop_cpus: frozenset[int]
    rings: RingPair
    kafka_rings: SendfilePair | None
    hot_tail_bytes: int
    """This shard's share of the page cache that the node keeps for recent records."""

    shm_limit_bytes: int
    """The most that the rings of clients on this machine may take."""

    reserve_bytes: int
    replica_lag_seconds: float


class StoreCredentials(Struct, frozen=True):
    """For etcd. Secrets stay in their files."""

    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    user: str | None = None
    password_file: str | None = None


class CoordinatorSpec(ChildSpec, frozen=True):
    store: str
    """`sqlite:PATH` with an absolute path, or `etcd://HOST:PORT,...`."""

    store_credentials: StoreCredentials
    address: str
    """Where other nodes reach `listener_fd`."""

    folder_id: str
    cluster_id: str | None
    highest_revision: int
    term_id: int = 0
    """What the data folder remembers. A store that does not match is never written to."""


class ExporterSpec(ChildSpec, frozen=True):
    router_address: str
    reserve_bytes: int


# To a child.


class Update(Struct, frozen=True, tag=True):
    """For the children of the data plane. The first comes once the node's return is stored."""

    node_epoch: int
    change: MetadataDelta


class Stop(Struct, frozen=True, tag=True):
    pass


class KafkaReport(Struct, frozen=True, tag=True):
    """From the Kafka listener, and passed on to the router, which reports it in its stats."""

    counts: KafkaCounts
    turns: TurnTimes


ToChild = Update | Stop | KafkaReport


# From a child.


class ChildStatus(Struct, frozen=True, tag=True):
    """A sign of life, sent at once when `revision` rises."""

    revision: int
    """The metadata that the child has fully acted on: a shard has opened those logs."""

    disk_full: bool = False


class ReplicaReports(Struct, frozen=True, tag=True):
    """From a shard, for the active coordinator."""

    reports: tuple[Report, ...]


class ActiveCoordinator(Struct, frozen=True, tag=True):
    """From the coordinator process: who holds the lease, as the store has it."""

    address: str
    epoch: int


class Fatal(Struct, frozen=True, tag=True):
    """The node must not run. The supervisor prints the reason and exits."""

    reason: str


FromChild = ChildStatus | ReplicaReports | KafkaReport | ActiveCoordinator | Fatal
