"""A shard's core: all that it does, without sockets, threads or a clock of its own.

The shell (`mq.shard.process`, or the simulator's) has these duties, all on one thread:

1. Hand over events as they come: `update` for metadata, `request`, `sendfile_fetch` and
   `client_left` for clients, `peer_request` and `peer_response` for other shards. Run the I/O
   threads' callbacks, and call `tick` every `TICK_SECONDS`.
2. After each round of events, call `end_turn` and carry out its effects in order. Repeat until it
   returns none. Every `FetchResponse` must be finished, even if it cannot be sent.
3. Tell the supervisor the `settled_revision`.
4. To shut down, call `stop`, end one more turn, and call `close`.

`request` and `end_turn` are in the compiled base, `dispatch.pyx`.
"""

from collections.abc import Callable

from mq.log import IoThreads, Log, Storage
from mq.process.supervision import Update
from mq.protocol import fetch, replication
from mq.protocol.apis import Route, decode_request
from mq.protocol.control import AddPartitionsOnLeader, DeleteRecords, ListOffsets
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ShardId
from mq.protocol.shm import GetShmTicket
from mq.protocol.stats import GetShardStats, MeasureBacklogs
from mq.replica.context import Clock, ShardContext
from mq.replica.damage.patch_requests import PatchRequests
from mq.replica.dispatch import BaseHost
from mq.replica.effects import Caller, IssueTicket, Reply
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas
from mq.replica.replication.fetcher import ReplicaFetcher
from mq.replica.replication.follower_sessions import FollowerSessions
from mq.replica.replication.throttle import ReplicationThrottle
from mq.replica.requests.deletions import DeleteRecordsRequests
from mq.replica.requests.fetch import FetchRequests
from mq.replica.requests.offsets import ListOffsetsRequests
from mq.replica.requests.produce import ProduceRequests
from mq.replica.requests.sendfile import FileSharer, SendfileRequests
from mq.replica.requests.stats import BacklogRequests, StatsRequests

TICK_SECONDS = 0.125


class ReplicaHost(BaseHost):
    def __init__(
        self,
        me: ShardId,
        clock: Clock,
        make_storage: Callable[["ReplicaHost"], Storage],
        threads: IoThreads,
        lag_seconds: float,
        *,
        secured: bool = False,
    ) -> None:
        """`make_storage` gets the host, which is the listener of its storage."""
        context = self._context = ShardContext(
            me, clock, make_storage(self), threads, lag_seconds, secured
        )
        context.storage.tick(context.wall_ms())  # A log that opens needs to know the time.
        self.view = context.view
        self.storage = context.storage
        self.authorizer = context.authorizer
        self.replicas = HostedReplicas(context)
        self._produces = ProduceRequests(context, self.replicas)
        self._fetches = FetchRequests(context, self.replicas)
        self._sendfile = SendfileRequests(context.metrics, self.replicas, self._fetches)
        self._offsets = ListOffsetsRequests(context, self.replicas)
        self._deletions = DeleteRecordsRequests(context, self.replicas)
        self._stats = StatsRequests(context, self.replicas)
        self._backlogs = BacklogRequests(context, self.replicas)
        self._throttle = ReplicationThrottle(context, self.replicas)
        self._follower_sessions = FollowerSessions(context, self._throttle)
        self._fetcher = ReplicaFetcher(context)
        self._patch_requests = PatchRequests(context, self.replicas)
        self._leaders: dict[PartitionId, Leader] = {}
        self._active = {}
        self.settled_revision = 0
        """The last metadata for which every log is open."""

    def update(self, update: Update) -> None:
        self._is_settled = False
        self._context.node_epoch = update.node_epoch
        self._context.view.apply(update.change)
        self.replicas.apply(update.change)
        if self._context.secured and (update.change.principals or update.change.base is None):
            self._fetches.end_all()
        self._throttle.apply(update.change)
        for state in update.change.partitions:
            if state.newcomers:  # One may have sent its position before this shard knew of it.
                self._follower_sessions.adopt(state.id)
        self._context.metrics.forget(update.change.deleted_topics)

    def sendfile_fetch(self, caller: Caller, body: memoryview, files: FileSharer) -> None:
        """Serve a fetch of the Kafka listener."""
        try:
            self._sendfile.receive(caller, body, files)
        except Error as error:
            self._context.effects.append(Reply(caller.client, *caller.header.refusal(error)))

    def client_left(self, client: bytes) -> None:
        """For a port that can tell. What is kept for other clients expires."""
        self._fetches.end(client)

    def peer_request(self, peer: bytes, message: memoryview) -> None:
        """Serve a follower, or a damaged peer. Raises an `Error` if the message is bad."""
        request = replication.decode_request(message)
        if isinstance(request, replication.PatchRequest):
            self._patch_requests.receive(peer, request)
        else:
            self._follower_sessions.receive(peer, request)

    def peer_response(self, sender: ShardId, message: memoryview) -> None:
        reply = replication.decode_reply(message)
        if reply.session != replication.PATCH_SESSION:
            self._fetcher.receive(sender, reply)
            return
        for position, section in fetch.decode_reply(reply.sections):
            if replica := self.replicas.get(position.partition):
                replica.patching.receive(sender.node, bool(reply.sequence), position, section)

    def log_checkpointed(self, log: Log) -> None:
        if (replica := self.replicas.get(log.id)) and replica.log is log:
            replica.checkpointed()

    def log_damaged(self, log: Log, error: Error) -> None:
        if replica := self.replicas.get(log.id):
            replica.read_failed(log, error)

    def log_failed(self, log: Log, error: Error) -> None:
        if (replica := self.replicas.get(log.id)) and replica.log is log:
            replica.failed(error)

    def tick(self) -> None:
        """Call every `TICK_SECONDS`."""
        now = self._context.clock.monotonic()
        self._context.storage.tick(self._context.wall_ms())
        self._fetches.tick(now)
        self._throttle.tick(now)
        self._follower_sessions.tick()
        self._fetcher.tick(now)
        self._context.scrubber.tick()
        for partition in list(self._active):
            if (replica := self.replicas.get(partition)) and not replica.is_idle:
                replica.tick(now)
            else:
                del self._active[partition]

    def stop(self) -> None:
        """Give up every role. The next `end_turn` tells the clients that still wait."""
        self.replicas.close()
        self._is_stopped = True

    def close(self) -> bool:
        """Sync and close the logs, blocking. True if everything is durable."""
        return self._context.storage.close()

    def _control(self, caller: Caller, body: bytes) -> None:
        request = decode_request(Route.SHARD, body)
        self.authorizer.authorize(caller.client, request)
        match request:
            case ListOffsets():
                self._offsets.receive(caller, request)
            case DeleteRecords():
                self._deletions.receive(caller, request)
            case AddPartitionsOnLeader():
                self._produces.add_partitions(caller, request)
            case GetShardStats():
                self._stats.receive(caller)
            case MeasureBacklogs():
                self._backlogs.receive(caller, request)
            case GetShmTicket():
                self._context.effects.append(IssueTicket(caller, request))

    def _settle(self) -> None:
        if self.replicas.settled:
            self.settled_revision, self._is_settled = self.view.revision, True
            self._context.started = self.settled_revision > 0

    def _notify(self, partition: PartitionId, now: float) -> None:
        """Tell everything that watches a partition that it has changed."""
        replica = self.replicas.get(partition)
        leader, follower = (replica.leader, replica.follower) if replica else (None, None)
        if leader is None:
            self._leaders.pop(partition, None)
        elif self._leaders.get(partition) is not leader:
            self._leaders[partition] = leader
            self._follower_sessions.adopt(partition)
        self._fetches.wake(partition)
        self._follower_sessions.wake(partition)
        self._fetcher.follow(partition, follower)
        if replica and not replica.is_idle:
            self._active[partition] = None
            replica.report(now)
        else:
            self._active.pop(partition, None)
