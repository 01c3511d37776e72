"""A shard's core: all that it does, without sockets, threads or a clock of its own.

The shell (`mq.shard.process`, or the simulator's) has these duties, all on one thread:

1. Hand over events as they come: `update` for metadata, `request`, `sendfile_fetch` and
   `client_left` for clients, `peer_request` and `peer_response` for other shards. Run the I/O
   threads' callbacks, and call `tick` every `TICK_SECONDS`.
2. After each round of events, call `end_turn` and carry out its effects in order. Repeat until it
   returns none. Every `FetchResponse` must be finished, even if it cannot be sent.
3. Tell the supervisor the `settled_revision`.
4. To shut down, call `stop`, end one more turn, and call `close`.
"""

from collections.abc import Callable

from mq.log import IoThreads, Log, Storage
from mq.process.supervision import Update
from mq.protocol import fetch, replication
from mq.protocol.apis import Route, decode_request
from mq.protocol.control import AddPartitionsOnLeader, DeleteRecords, ListOffsets
from mq.protocol.errors import Error, InvalidRequest
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ShardId
from mq.protocol.shm import GetShmTicket
from mq.protocol.stats import GetShardStats, MeasureBacklogs
from mq.protocol.wire import Header, Kind
from mq.replica.context import Clock, ShardContext
from mq.replica.damage.patch_requests import PatchRequests
from mq.replica.effects import Caller, Effect, IssueTicket, Reply
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas, Replica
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


class ReplicaHost:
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
        self._follower_sessions = FollowerSessions(context, self.replicas, self._throttle)
        self._fetcher = ReplicaFetcher(context)
        self._patch_requests = PatchRequests(context, self.replicas)
        self._handlers = {
            Kind.PRODUCE: self._produces.receive,
            Kind.COORDINATOR_PRODUCE: self._produces.receive_from_coordinator,
            Kind.FETCH: self._fetches.receive,
            Kind.CONTROL: self._control,
        }
        self._leaders: dict[PartitionId, Leader] = {}
        self._active: dict[PartitionId, Replica] = {}
        """The replicas that a tick looks at, so that idle ones cost nothing."""

        self.settled_revision = 0
        """The last metadata for which every log is open."""

    def update(self, update: Update) -> None:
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

    def request(self, client: bytes, header: Header, body: memoryview) -> None:
        """Serve a client. The body may be written to, and is not kept."""
        try:
            if header.kind not in self._handlers:
                raise InvalidRequest(f"A shard serves no request of kind {header.kind.name}.")
            self.authorizer.authorize_kind(client, header.kind)
            self._handlers[header.kind](Caller(client, header), body)
        except Error as error:
            self._context.metrics.refused(error)
            self._context.effects.append(Reply(client, *header.refusal(error)))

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

    def log_synced(self, log: Log) -> None:
        if (replica := self.replicas.get(log.id)) and replica.log is log:
            replica.synced()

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
        for partition, replica in list(self._active.items()):
            replica.tick(now)
            if replica.is_idle:
                del self._active[partition]

    def end_turn(self) -> list[Effect]:
        """Act on what the turn's events changed. Repeat until this returns nothing."""
        context = self._context
        now = context.clock.monotonic()
        while context.changed:
            changed, context.changed = context.changed, {}
            for partition in changed:
                self._notify(partition, now)
        if self._follower_sessions.due:
            self._follower_sessions.respond(now)
        if self._fetches.due:
            self._fetches.respond(now)
        if self._fetcher.due:
            self._fetcher.send_fetches(now)
        self._produces.release()
        if self.replicas.settled:
            self.settled_revision = context.view.revision
            context.started = self.settled_revision > 0
        effects, context.effects = context.effects, []
        return effects

    def stop(self) -> None:
        """Give up every role. The next `end_turn` tells the clients that still wait."""
        self.replicas.close()
        self._produces.release(despite_the_disk=True)

    def close(self) -> bool:
        """Sync and close the logs, blocking. True if everything is durable."""
        return self._context.storage.close()

    def _control(self, caller: Caller, body: memoryview) -> None:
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

    def _notify(self, partition: PartitionId, now: float) -> None:
        """Tell everything that watches a partition that it has changed."""
        replica = self.replicas.get(partition)
        leader, follower = (replica.leader, replica.follower) if replica else (None, None)
        if leader is None:
            self._leaders.pop(partition, None)
        elif self._leaders.get(partition) is not leader:
            self._leaders[partition] = leader
            self._follower_sessions.adopt(partition)
        if partition in self._fetches.watchers:
            self._fetches.wake(partition)
        if partition in self._follower_sessions.watchers:
            self._follower_sessions.wake(partition)
        if follower or partition in self._fetcher.session_of:
            self._fetcher.follow(partition, follower)
        if replica and not replica.is_idle:
            self._active[partition] = replica
            replica.report(now)
        else:
            self._active.pop(partition, None)
