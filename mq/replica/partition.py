"""The partitions that live on this shard. Each has a `Replica`, which owns its log and its role.

A replica's log is in one `LogStatus`:

    from         event                                                       to
    (new)        the metadata puts the partition here                        OPENING
    OPENING      the log opens                                               OPEN
    OPENING      it does not                                                 OFFLINE
    OPEN         the follower must cut its log, or empty it                  TRUNCATING
    TRUNCATING   the cut is durable                                          OPEN
    either       the log fails                                               OFFLINE
    OFFLINE      a tick finds no fault, or a peer has patched the files      OPENING
    OPEN,        the log is damaged, and nobody counts on it any more: the   OPENING
    OFFLINE      replica sets its files aside and starts over, empty

A *fault* is a failure of the disk, or damage that patching has not cured. A passing shortage of
space or descriptors is none. The replica reports its fault until the coordinator has acted on it.

After each event `_reconcile` derives the role, which lasts for one leader epoch:

    log        fault   the metadata's leader               role
    OPEN       no      this node                           `Leader`
    OPEN       no      another node                        `Follower`
    OPEN       yes     this node, and no other may lead    `Leader`, for the records it still has
    otherwise                                              none
"""

import logging
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from mq.log import SHORTAGES, Log, LogDamaged, is_patchable
from mq.protocol.errors import Error, NotLeader
from mq.protocol.metadata import MetadataDelta, Partition, PartitionId, ReplicaLabel, Topic
from mq.protocol.replication import LogEnd, ReplicaFault, Report
from mq.replica.context import ShardContext
from mq.replica.damage.patching import Patching
from mq.replica.follower import Follower
from mq.replica.leader import Leader

logger = logging.getLogger(__name__)

_REPEAT_REPORT_SECONDS = 0.4


class LogStatus(Enum):
    OPENING = auto()
    OPEN = auto()
    TRUNCATING = auto()
    OFFLINE = auto()


class _Fault(NamedTuple):
    error: Error
    leader_epoch: int
    """When it was found. The replica has reported no progress to a leader since."""


class Replica:
    def __init__(
        self, context: ShardContext, state: Partition, topic: Topic, missing: bool
    ) -> None:
        self._context = context
        self._me = context.me.node
        self.state = state
        self._topic = topic
        self.status = LogStatus.OPENING
        self.log: Log | None = None
        """`None` while it is opening or offline."""

        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self._fault: _Fault | None = None
        self._closed = False
        self._missing = missing
        """The node started without this log's folder, and has not been in the ISR since."""

        self._may_have_old_files = True
        self._last_report: Report | None = None
        self._repeat_at = 0.0
        self.patching = Patching(context, self)
        self._open()

    @property
    def is_idle(self) -> bool:
        """Whether `tick` can have nothing to do until the next event."""
        role = self.leader or self.follower
        return role is not None and role.is_idle and not (self._fault or self.patching.damage)

    @property
    def fault(self) -> Error | None:
        """How its log is damaged, or has failed."""
        return self._fault.error if self._fault else self.patching.lasting_damage

    def update(self, state: Partition, topic: Topic) -> None:
        self.state, self._topic = state, topic
        self._reconcile()

    def refusal(self) -> Error:
        """Why a request for the leader is not served here."""
        state = self.state
        if self._fault and state.may_lead(self._me) and not state.has_successor(self._me):
            # Each raise would add to its traceback, whose frames hold the refused request.
            return self._fault.error.with_traceback(None)
        if state.leader == self._me and self.log is None and self._context.storage.full:
            return self._context.disk_full_error(state)
        return _not_leader(self._context, state)

    def checkpointed(self) -> None:
        """The log has made more of its compaction or deletions durable."""
        if self.leader:
            self.leader.checkpointed()
        self._context.changed[self.state.id] = None

    def read_failed(self, log: Log, error: Error) -> None:
        """A read on an I/O thread can end after its log has been replaced."""
        if log is not self.log or self._closed or isinstance(error, SHORTAGES):
            return
        if isinstance(error, LogDamaged) and self._may_patch(error):
            self.patching.report_damage(error)
            self._context.scrubber.alert(self, log, error.offset or 0)
        else:
            self._note_fault(error)

    def reopen_after_patch(self) -> None:
        self._fault = None
        self._open()

    def patching_failed(self, damage: LogDamaged) -> None:
        if self.log:
            self._note_fault(damage)

    def failed(self, error: Error) -> None:
        """The log can be neither read nor written any more."""
        was_truncating = self.status is LogStatus.TRUNCATING
        self.status, self.log = LogStatus.OFFLINE, None
        self.patching.give_up()
        if was_truncating and isinstance(error, SHORTAGES):
            self._reconcile()  # A cut is atomic, so `tick` may open the log and begin again.
        else:
            self._note_fault(error)

    def tick(self, now: float) -> None:
        if role := self.leader or self.follower:
            role.tick(now)
        elif self.status is LogStatus.OFFLINE and not self._fault:
            self._open()
        elif self._may_start_over():
            self._start_over()
        self.patching.tick(now)
        self.report(now)

    def report(self, now: float) -> None:
        """Tell the coordinator what it must decide, and repeat that until it has."""
        report = self._pending_report()
        if report and (report != self._last_report or self._repeat_at <= now):
            self._context.effects.append(report)
            self._last_report, self._repeat_at = report, now + _REPEAT_REPORT_SECONDS

    def close(self) -> None:
        self._closed = True
        self.patching.give_up()
        self._drop_role()

    def _open(self) -> None:
        self.status = LogStatus.OPENING
        self._context.storage.open(self.state.id, self._label(), self._opened)

    def _opened(self, result: Log | Error) -> None:
        if isinstance(result, Log):
            self.status, self.log = LogStatus.OPEN, result
        else:
            self.status = LogStatus.OFFLINE
            if not isinstance(result, SHORTAGES):  # After those, `tick` tries again.
                self._note_fault(result)
        self._reconcile()

    def _may_patch(self, error: Error) -> bool:
        return len(self.state.replicas) > 1 and is_patchable(error)

    def _may_recover_from(self, error: Error) -> bool:
        if isinstance(error, LogDamaged) and self._may_patch(error):
            return not self.patching.is_lost(error)
        return self.state.has_successor(self._me)

    def _note_fault(self, error: Error) -> None:
        if self._fault is None or self.log is None:
            logger.error("%s: %s", self._context.view.name_of(self.state.id), error)
            self._fault = _Fault(error, self.state.leader_epoch)
            is_offline = self.log is None and not self._closed
            if is_offline and isinstance(error, LogDamaged) and self._may_patch(error):
                self.patching.report_damage(error)
            self._reconcile()

    def _truncate(self, change: Callable[[Callable[[], None]], None]) -> None:
        def done() -> None:
            if self.status is LogStatus.TRUNCATING:
                self.status = LogStatus.OPEN
            self._reconcile()

        self.status = LogStatus.TRUNCATING
        self._drop_role()
        change(done)

    def _reconcile(self) -> None:
        """Bring the role in line with the metadata and the state of the log."""
        if self._closed:
            return
        state, config, log = self.state, self._topic.config, self.log
        self._context.changed[state.id] = None
        if log and log.was_repaired and not self._fault and state.has_successor(self._me):
            self._note_fault(LogDamaged("A repair dropped batches, so another replica is copied."))
            return
        role, predecessor = self.leader or self.follower, self.leader
        if predecessor and state.leader == self._me and log and self._may_serve():
            if predecessor.state.leader_epoch != state.leader_epoch:
                self._lead(log).take_over_from(predecessor)
        elif role and (role.state.leader_epoch != state.leader_epoch or not self._may_serve()):
            self._drop_role()
        if self._may_start_over():
            self._start_over()
        if log is None or not self._may_serve():
            return
        log.relabel(self._label())
        if self.leader:
            self.leader.update(state, config)
        elif self.follower:
            self.follower.update(state)
        elif state.leader == self._me:
            self._lead(log)
        elif state.leader is not None:
            self.follower = Follower(self._context, state, log, self._truncate)
            self._context.roles[state.id] = self.follower
        if self._may_have_old_files and self._fault is None and self._me in state.isr:
            self._may_have_old_files = self._missing = False
            self._context.storage.discard_set_aside(state.id)

    def _lead(self, log: Log) -> Leader:
        on_damage = partial(self.read_failed, log), self._may_recover_from
        self.leader = Leader(self._context, self.state, self._topic.config, log, *on_damage)
        self._context.roles[self.state.id] = self.leader
        return self.leader

    def _may_serve(self) -> bool:
        if self.status is not LogStatus.OPEN:
            return False
        state = self.state
        return not self._fault or (state.leader == self._me and not state.has_successor(self._me))

    def _may_start_over(self) -> bool:
        """Whether nobody counts on the damaged copy any more, and there is a leader to copy."""
        state, fault = self.state, self._fault
        return (
            fault is not None
            and isinstance(fault.error, LogDamaged)
            and self.status is not LogStatus.TRUNCATING
            and not self.patching.has_untried_damage
            and state.leader not in (None, self._me)
            and state.leader_epoch > fault.leader_epoch
            and not state.may_lead(self._me)
        )

    def _start_over(self) -> None:
        name = self._context.view.name_of(self.state.id)
        logger.warning("%s is copied again; its old files stay until it is back in the ISR", name)
        self.log = self._fault = None
        self.patching.give_up()
        self._may_have_old_files = True
        self._context.storage.set_aside(self.state.id)
        self._open()

    def _drop_role(self) -> None:
        if self.leader:
            self.leader.resign()
        if self.follower:  # The fetcher learns of this only when the turn ends.
            self.follower.cancel_fetch()
        self.leader = self.follower = None
        self._context.roles.pop(self.state.id, None)
        self._context.changed[self.state.id] = None

    def _pending_report(self) -> Report | None:
        state, fault, log = self.state, self._fault, self.log
        if self.leader:
            return self.leader.proposal or self.leader.unstored_deletion
        if self.follower and self.follower.lost_tail:
            return self.follower.lost_tail
        leads_offline = log is None and state.leader == self._me and len(state.replicas) > 1
        if fault and (state.has_successor(self._me) or leads_offline):
            counted_on = state.may_lead(self._me) or state.leader_epoch == fault.leader_epoch
            if counted_on:
                return ReplicaFault(state.id, state.leader_epoch, str(fault.error), log is None)
        if state.leader is not None:
            return None
        if log is None:
            return LogEnd(state.id, state.leader_epoch, None, 0, damaged=True) if fault else None
        if self.status is LogStatus.TRUNCATING:
            return None
        missing = self._missing or (log.was_repaired and len(state.replicas) > 1)
        end = state.id, state.leader_epoch, log.last_epoch, log.end_offset
        return LogEnd(*end, missing=missing, deleted_below=log.saved_deleted_below)

    def _label(self) -> ReplicaLabel:
        state, view = self.state, self._context.view
        places = state.id.number, state.replicas, state.min_isr
        return ReplicaLabel(self._topic, *places, view.cluster_id, view.revision)


class HostedReplicas:
    """The replicas that the metadata puts on this shard."""

    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self._replicas: dict[PartitionId, Replica] = {}
        self._opening: list[Replica] = []
        self._orphans = context.storage.stored() if context.me.number == 0 else []
        """Folders that no replica here holds, but that this shard deletes once that is decided.
        Shard 0 takes on all that are found at start-up."""

        self._found_at_start: set[PartitionId] | None = set(context.storage.stored())
        """Kept until the first metadata, whose replicas should all have had a folder."""

        self.get = self._replicas.get

    @property
    def settled(self) -> bool:
        """Whether every log is open, and every dropped one out of another shard's way."""
        while self._opening and self._opening[-1].status is not LogStatus.OPENING:
            self._opening.pop()
        return not (self._opening or self._context.storage.moving_folders)

    def held(self) -> list[Replica]:
        return list(self._replicas.values())

    def leader(self, partition: PartitionId) -> Leader | None:
        replica = self._replicas.get(partition)
        return replica.leader if replica else None

    def require_leader(self, partition: PartitionId) -> Leader:
        if leader := self.leader(partition):
            return leader
        raise self.refusal(partition)

    def refusal(self, partition: PartitionId) -> Error:
        """Why this shard does not serve the partition as its caller believes."""
        if replica := self._replicas.get(partition):
            return replica.refusal()
        if state := self._context.view.partitions.get(partition):
            return _not_leader(self._context, state)
        return NotLeader(f"Node {self._context.me.node} does not know the partition.")

    def apply(self, change: MetadataDelta) -> None:
        """Open, update and drop replicas, after the view has taken in the change."""
        view = self._context.view
        affected = {state.id: None for state in change.partitions}
        topic_ids = {topic.id for topic in change.topics}.union(change.deleted_topics)
        # A follower that caught up while its node counted as dead may join once that is alive.
        if change.base is None or any(node.alive for node in change.nodes):
            affected.update(dict.fromkeys(self._replicas))
        elif topic_ids:
            affected.update((held, None) for held in self._replicas if held.topic_id in topic_ids)
        for partition in affected:
            self._place(partition)
        self._found_at_start = None
        orphans, self._orphans = self._orphans, []
        for partition in orphans:
            if self._is_dropped(partition):
                self._context.storage.delete(partition)
            elif partition not in view.partitions:
                self._orphans.append(partition)

    def close(self) -> None:
        for replica in self._replicas.values():
            replica.close()

    def _place(self, partition: PartitionId) -> None:
        view, me = self._context.view, self._context.me
        state = view.partitions.get(partition)
        replica = self._replicas.get(partition)
        if state and me.node in state.replicas and view.shard_of(state, me.node) == me.number:
            topic = view.topics[partition.topic_id]
            if replica:
                replica.update(state, topic)
            else:
                missing = self._found_at_start is not None and partition not in self._found_at_start
                replica = self._replicas[partition] = Replica(self._context, state, topic, missing)
                self._opening.append(replica)
        elif replica:
            self._replicas.pop(partition).close()
            self._orphans.append(partition)

    def _is_dropped(self, partition: PartitionId) -> bool:
        """Whether the cluster has decided that this node shall not keep the partition.

        A partition that the metadata merely lacks is no such decision, and keeps its files.
        """
        view = self._context.view
        if state := view.partitions.get(partition):
            return self._context.me.node not in state.replicas
        return partition.topic_id in view.deleted_topics


def _not_leader(context: ShardContext, state: Partition) -> NotLeader:
    name = context.view.name_of(state.id)
    if state.leader is None:
        return NotLeader(f"{name} has no leader. Run `mq cluster health` to see why.")
    return NotLeader(f"Shard {context.me.number} of node {context.me.node} does not lead {name}.")
