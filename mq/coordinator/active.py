"""One term as the active coordinator: it gathers reports, decides in batches, stores, publishes.

What arrives during a write waits for the next batch. Nobody learns of a decision, a refusal
included, before a write that began after it has succeeded: only that proves the lease was held.
"""

from collections import OrderedDict
from collections.abc import Callable, Generator
from logging import WARNING
from random import Random

from mq.coordinator.cluster import admin, compacted, elections, log_lines, nodes, partitions, topics
from mq.coordinator.cluster.admin import AdminQueue
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.liveness import Liveness
from mq.coordinator.cluster.nodes import NodeRegistry
from mq.coordinator.cluster.partitions import ShardReports
from mq.coordinator.cluster.publisher import MetadataPublisher
from mq.coordinator.cluster.state import MetadataEntry
from mq.coordinator.effects import LogLine, Result, Script, Turn, Wait
from mq.coordinator.groups.coordinator import GroupCoordinator
from mq.coordinator.internal_topics.creation import InternalTopics
from mq.coordinator.leader_requests import LeaderRequests
from mq.coordinator.moves import progress
from mq.coordinator.moves.plan import MoveScheduler
from mq.coordinator.standby import Takeover
from mq.coordinator.transactions.coordinator import TransactionCoordinator
from mq.protocol.control import AddPartitions
from mq.protocol.errors import Busy, Error, Unavailable
from mq.protocol.membership import Heartbeat, NodeRefused, Register, ToCoordinator
from mq.protocol.metadata import MetadataDelta, Partition, PartitionId, Topic
from mq.protocol.moves import MoveStatus

RENEW_INTERVAL = 0.4

SURE_OF_LEASE_SECONDS = 0.9
"""This long after its last write the coordinator stops answering heartbeats, so that nodes look
for a successor."""

PREFERRED_LEADER_DELAY = 3.0

PREPARE_SECONDS = 5.0
"""How long a request may wait for the nodes before it is decided, while later requests wait too."""

STEPS_PER_RENEWAL = 5000
"""The steps of a long decision between renewals of the lease: some tens of milliseconds."""


class Term:
    def __init__(
        self, turn: Turn, takeover: Takeover, random: Random, wall_clock_ms: Callable[[], int]
    ) -> None:
        self._turn = turn
        self._random = random
        self._wall_clock_ms = wall_clock_ms
        self.state = takeover.state
        self._metadata_log = takeover.metadata_log
        view, holder = self.state.view, self._metadata_log.head.holder
        predecessor = takeover.predecessor.node_id if takeover.predecessor else None
        self.liveness = Liveness(holder.node_id, predecessor, turn.now)
        self.liveness.follow(view.nodes.values(), turn.now)
        self.requests = AdminQueue(turn)
        self._publisher = MetadataPublisher(turn, view, holder.address, takeover.changes)
        self._registry = NodeRegistry(turn, self.state, self.liveness, self._publisher)
        self._reports = ShardReports(view)
        self._dropped_in = dict.fromkeys(view.nodes, view.revision)
        """By node, the last revision that may have dropped a replica from it. A dead node counts
        too: it may only be paused, and go on from where it stood."""

        self._preferred_election_at: OrderedDict[PartitionId, float] = OrderedDict()
        """When each partition goes back to its preferred leader, the soonest first."""

        for partition in view.partitions.values():
            self._schedule_preferred_election(partition)
        self._internal = InternalTopics(turn, self._is_dropping, random)
        self._scheduler = MoveScheduler(turn, self.state, self._is_dropping)
        self.leaders = LeaderRequests(turn, view, random)
        want = self._internal.want
        self.groups = GroupCoordinator(turn, view, self.leaders, random, wall_clock_ms, want)
        self.transactions = TransactionCoordinator(
            turn, view, self.leaders, self.groups.transactional, random, wall_clock_ms, want
        )

    @property
    def is_sure_of_lease(self) -> bool:
        """Whether it has renewed its lease too recently for anyone to have taken over."""
        return self._turn.now - self._metadata_log.written_at < SURE_OF_LEASE_SECONDS

    def describe_moves(self) -> MoveStatus:
        return progress.describe(self.state, self._reports)

    def receive(self, peer: bytes, message: ToCoordinator) -> None:
        if isinstance(message, Register):
            self._registry.register(peer, message)
            return
        view, sender = self.state.view, message.sender
        node = view.nodes.get(sender.node_id)
        if message.cluster_id != view.cluster_id:
            return
        if sender.folder_id in self.state.removals:
            self._publisher.send(peer, NodeRefused(sender, nodes.removed(sender.node_id)))
            return
        if node is None:
            return
        if message.node_epoch < node.epoch:
            self._publisher.send(peer, NodeRefused(sender, nodes.superseded(node)))
        elif message.node_epoch == node.epoch and self._registry.is_current(sender):
            if isinstance(message, Heartbeat):
                self._on_heartbeat(peer, message)
            else:
                for report in message.reports:
                    self._reports.add(node, report)

    def serve(self, *, may_resign: bool, stopping: Callable[[], bool]) -> Script[None]:
        """Returns when the lease should be released, and raises `Deposed` if it is lost."""
        turn, metadata_log = self._turn, self._metadata_log
        yield from self._resume_writes()
        while not stopping():
            expired = self.liveness.expired(turn.now)
            if not self.liveness.may_be_cut_off(turn.now):
                may_resign = True
            elif expired and may_resign:
                turn.emit(LogLine(WARNING, "Most nodes are silent, so another coordinator may try"))
                return
            self._reply_to_requests()
            has_pending = expired or self._registry.has_pending or self._reports.has_pending
            due = min(self._internal.due, self._scheduler.due)
            is_due = self._is_preferred_election_due() or turn.now >= due
            if has_pending or is_due or self.requests.any_queued:
                yield from self._decide_for_nodes(expired)
                if turn.now >= self._internal.due:
                    yield from self._decide_for_internal_topics()
                if turn.now >= self._scheduler.due:
                    yield from self._decide_for_plan()
                if self.requests.any_queued:
                    yield from self._decide_request()
                if metadata_log.needs_snapshot(self.state):
                    yield from metadata_log.append(self.state.snapshot())
            elif turn.now >= (renew_at := metadata_log.written_at + RENEW_INTERVAL):
                yield from metadata_log.renew()
            else:
                yield Wait(min(renew_at, due, self.liveness.next_expiry(turn.now)))

    def _on_heartbeat(self, peer: bytes, heartbeat: Heartbeat) -> None:
        if heartbeat.revision > self.state.view.revision:
            return  # It has heard from a successor, which the next write will reveal.
        self._publisher.catch_up(peer, heartbeat)
        if self.is_sure_of_lease:
            self._publisher.acknowledge_heartbeat(heartbeat.sender.node_id)
        self._registry.on_heartbeat(peer, heartbeat)
        self._reply_to_requests()

    def _reply_to_requests(self) -> None:
        if self.requests.any_stored:
            self.requests.send_replies(self._publisher.settled_everywhere())

    def _decide_for_nodes(self, expired: list[int]) -> Script[None]:
        draft = self._new_draft()
        replies = self._registry.decide(draft, expired)
        partitions.apply_reports(draft, self._reports)
        while self._is_preferred_election_due():
            partition_id, _ = self._preferred_election_at.popitem(last=False)
            if partition_id in self.state.view.partitions:
                draft.elect_better_leader(partition_id)
        partitions.settle(draft, self._reports)
        entry = draft.entry()
        if entry or replies.refused:
            yield from self._store(entry, draft.lines)
        self._registry.send_replies(replies)

    def _decide_for_internal_topics(self) -> Script[None]:
        draft = self._new_draft()
        if self._internal.decide(draft):
            partitions.settle(draft, self._reports)
            yield from self._store(draft.entry(), draft.lines)

    def _decide_for_plan(self) -> Script[None]:
        draft = self._new_draft()
        self._scheduler.decide(draft)
        partitions.settle(draft, self._reports)
        if entry := draft.entry():
            yield from self._store(entry, draft.lines)

    def _decide_request(self) -> Script[None]:
        request = self.requests.begin()
        result: Result
        try:
            yield from self._prepare(request, self._turn.now + PREPARE_SECONDS)
            draft = self._new_draft()
            steps = admin.decide(draft, request, self._reports, self._is_dropping, self._random)
            result = yield from self._keeping_lease(steps)
        except Error as error:
            result = error
        if isinstance(result, Error) or admin.is_dry_run(request):
            yield from self._metadata_log.renew()
        else:
            partitions.settle(draft, self._reports)
            yield from self._store(draft.entry(), draft.lines)
        if isinstance(request, AddPartitions):
            yield from self._resume_writes()
        self.requests.finish(result, self.state.view.revision)

    def _prepare(self, request: admin.Request, deadline: float) -> Script[None]:
        """Before a topic grows, all its leaders stop taking writes.

        They hear of the growth one by one. So without the pause a key could be written to its new
        partition, and afterwards to its old one, whose records are read first.
        """
        if not isinstance(request, AddPartitions):
            yield from self._check_compaction(request, deadline)
            return
        trial = self._new_draft()
        topics.add_partitions(trial, request, self._random)
        if not trial.topics:
            return
        yield from self._check_compaction(request, deadline)
        if request.dry_run:
            return
        topic = self.state.view.topics[request.id]
        yield from self._await_replicas(topic, deadline)  # One that lags already costs no pause.
        draft = self._new_draft()
        topics.pause_writes(draft, topic)
        yield from self._store(draft.entry(), draft.lines)
        yield from self._await_replicas(topic, deadline)
        yield from self._check_compaction(request, deadline)

    def _resume_writes(self) -> Script[None]:
        """After a growth that was given up, in this term or an earlier one."""
        draft = self._new_draft()
        topics.resume_writes(draft)
        if entry := draft.entry():
            yield from self._store(entry, draft.lines)

    def _check_compaction(self, request: admin.Request, deadline: float) -> Script[None]:
        refusals: list[Error | None] = []
        compacted.check(self.state.view, self.leaders, request, refusals.append)
        while not refusals:
            yield from self._serve_nodes_meanwhile(
                deadline, "A leader of the topic has not answered."
            )
        if refusals[0]:
            raise refusals[0]

    def _await_replicas(self, topic: Topic, deadline: float) -> Script[None]:
        """Until each ISR has acted on the topic's record, and knows who leads it now.

        A former leader that has heard of neither can then commit nothing.
        """
        view, needed, checked = self.state.view, 0, 0
        epochs: list[int] = []
        while True:
            if checked != view.revision:
                checked, current = view.revision, view.partitions_of(topic)
                topics.require_leaders(view, current)
                in_sync = {node_id for partition in current for node_id in partition.isr}
                if epochs != (latest := [partition.leader_epoch for partition in current]):
                    epochs, needed = latest, view.revision
            if not (late := [n for n in in_sync if self._publisher.settled_on(n) < needed]):
                return
            why = f"Topic {topic.name!r} cannot grow yet, since node {min(late)} is behind."
            yield from self._serve_nodes_meanwhile(deadline, why)

    def _serve_nodes_meanwhile(self, deadline: float, why_waiting: str) -> Script[None]:
        """One step of `serve` amid a request, since elections must not wait for that."""
        now = self._turn.now
        expired = self.liveness.expired(now)
        if now >= deadline or (expired and self.liveness.may_be_cut_off(now)):
            raise Unavailable(f"{why_waiting} See `mq cluster health`, and try again.")
        if expired or self._registry.has_pending or self._reports.has_pending:
            yield from self._decide_for_nodes(expired)
        elif now >= (renew_at := self._metadata_log.written_at + RENEW_INTERVAL):
            yield from self._metadata_log.renew()
        else:
            yield Wait(min(renew_at, deadline, self.liveness.next_expiry(now)))

    def _keeping_lease(self, steps: Generator[None, None, Result]) -> Script[Result]:
        """Heartbeats and groups are served during each renewal. The state stays as it is."""
        while True:
            try:
                for _ in range(STEPS_PER_RENEWAL):
                    next(steps)
            except StopIteration as end:
                result: Result = end.value
                return result
            yield from self._metadata_log.renew()
            if self.liveness.expired(self._turn.now):
                raise Busy("A node has failed, and its partitions come first. Try again shortly.")

    def _new_draft(self) -> Draft:
        return Draft(self.state, self._wall_clock_ms())

    def _store(self, entry: MetadataEntry | None, lines: list[LogLine]) -> Script[None]:
        yield from self._metadata_log.append(entry) if entry else self._metadata_log.renew()
        self._turn.effects += lines
        if entry:
            self._apply(entry)

    def _apply(self, entry: MetadataEntry) -> None:
        change, view = entry.change, self.state.view
        self._turn.effects += log_lines.describe_entry(entry, view)
        for node in change.nodes:
            if node.id in view.nodes and node.epoch != view.nodes[node.id].epoch:
                self._publisher.disconnect(node.id)
        for node_id in change.removed_nodes:
            self._publisher.disconnect(node_id)
            self.liveness.forget(node_id)
        self._note_drops(change)
        relieved = [
            node.id
            for node in change.nodes
            if node.id in view.nodes and view.nodes[node.id].disk_full and not node.disk_full
        ]
        self.state.apply(entry)
        self.liveness.follow(change.nodes, self._turn.now)
        self._reports.drop_obsolete(change)
        for partition in change.partitions:
            self._schedule_preferred_election(partition)
        for node_id in relieved:
            for partition_id in self.state.loads[node_id].partitions:
                self._schedule_preferred_election(view.partitions[partition_id])
        self._publisher.publish(change)
        self._internal.follow(entry)
        self._scheduler.follow(entry)
        self.groups.follow(change)
        self.transactions.follow(change)

    def _note_drops(self, change: MetadataDelta) -> None:
        for new in change.partitions:
            old = self.state.view.partitions.get(new.id)
            if old and old.replicas != new.replicas:
                for node_id in set(old.replicas).difference(new.replicas):
                    self._dropped_in[node_id] = change.revision

    def _is_dropping(self, node_id: int) -> bool:
        return self._publisher.settled_on(node_id) < self._dropped_in.get(node_id, 0)

    def _schedule_preferred_election(self, partition: Partition) -> None:
        if elections.better_leader(partition, self.state.view.nodes) is not None:
            self._preferred_election_at.setdefault(
                partition.id, self._turn.now + PREFERRED_LEADER_DELAY
            )
        else:
            self._preferred_election_at.pop(partition.id, None)

    def _is_preferred_election_due(self) -> bool:
        soonest = next(iter(self._preferred_election_at.values()), None)
        return soonest is not None and soonest <= self._turn.now
