"""One partition on this shard: opens its log, takes the role that the metadata gives it, and
has damage patched, or else steps aside."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mq.log import SHORTAGES, Log, LogDamaged, is_patchable
from mq.protocol.errors import Error, NotLeader
from mq.protocol.metadata import Partition, ReplicaLabel, Topic
from mq.protocol.replication import LogEnd, ReplicaFault, Report
from mq.replica.context import ShardContext
from mq.replica.damage.patching import Patching
from mq.replica.follower import Done, Follower
from mq.replica.leader import Leader

logger = logging.getLogger(__name__)

_REPEAT_REPORT_SECONDS = 0.4


class _Fault(NamedTuple):
    error: Error
    leader_epoch: int
    """When it was found. The replica has vouched for nothing since."""


class Replica:
    def __init__(
        self, context: ShardContext, state: Partition, topic: Topic, missing: bool
    ) -> None:
        self._context = context
        self._me = context.me.node
        self.state = state
        self._topic = topic
        self.log: Log | None = None
        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self.opening = False
        self._truncating = False
        self._closed = False
        self._fault: _Fault | None = None
        self._missing = missing
        self._may_have_old_files = True
        self._last_report: Report | None = None
        self._repeat_at = 0.0
        self.patching = Patching(context, self)
        self._open()

    @property
    def is_idle(self) -> bool:
        """Whether `tick` can have nothing to do until the next event."""
        role = self.leader or self.follower
        return role is not None and role.is_idle and self._fault is None and self.patching.is_idle

    @property
    def fault(self) -> Error | None:
        """How its log is damaged, or has failed."""
        return self._fault.error if self._fault else self.patching.lasting_damage

    @property
    def is_patching(self) -> bool:
        return self.patching.has_untried_damage

    def update(self, state: Partition, topic: Topic) -> None:
        self.state, self._topic = state, topic
        self._reconcile()

    def refusal(self) -> Error:
        """Why a request for the leader is not served here."""
        state = self.state
        if self._fault and state.may_lead(self._me) and not state.has_successor(self._me):
            return self._fault.error
        if state.leader == self._me and self.log is None and self._context.storage.full:
            return self._context.disk_full_error(state)
        return not_leader(self._context, state)

    def synced(self) -> None:
        if self.leader:
            self.leader.advance()
            self.leader.update_cleaned_by_all()
        self._context.changed[self.state.id] = None

    def read_failed(self, log: Log, error: Error) -> None:
        """A read on a helper thread can end after its log has been replaced."""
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
        was_truncating, self._truncating = self._truncating, False
        self.log = None
        self.patching.give_up()
        if was_truncating and isinstance(error, SHORTAGES):
            self._reconcile()  # A cut is atomic, so `tick` may open the log and begin again.
        else:
            self._note_fault(error)

    def tick(self, now: float) -> None:
        if role := self.leader or self.follower:
            role.tick(now)
        elif not (self.log or self.opening or self._fault):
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
        self.opening = True
        self._context.storage.open(self.state.id, self._label(), self._opened)

    def _opened(self, result: Log | Error) -> None:
        self.opening = False
        if isinstance(result, Log):
            self.log = result
        elif not isinstance(result, SHORTAGES):  # After those, `tick` tries again.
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

    def _truncate(self, change: Callable[[Done], None]) -> None:
        def done() -> None:
            self._truncating = False
            self._reconcile()

        self._truncating = True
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
                self.leader = self._new_leader(log)
                self.leader.take_over_from(predecessor)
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
            self.leader = self._new_leader(log)
        elif state.leader is not None:
            self.follower = Follower(self._context, state, log, self._truncate)
        if self._may_have_old_files and self._fault is None and self._me in state.isr:
            self._may_have_old_files = self._missing = False
            self._context.storage.discard_set_aside(state.id)

    def _new_leader(self, log: Log) -> Leader:
        on_damage = partial(self.read_failed, log), self._may_recover_from
        return Leader(self._context, self.state, self._topic.config, log, *on_damage)

    def _may_serve(self) -> bool:
        if self.log is None or self._truncating:
            return False
        # With damage, only the last replica that may lead goes on, for the records it still has.
        state = self.state
        return not self._fault or (state.leader == self._me and not state.has_successor(self._me))

    def _may_start_over(self) -> bool:
        """Whether nobody counts on the damaged copy any more, and there is a leader to copy."""
        state, fault = self.state, self._fault
        return (
            fault is not None
            and isinstance(fault.error, LogDamaged)
            and not (self._truncating or self.patching.has_untried_damage)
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
        if self.follower:  # Its session learns of this only when the turn ends.
            self.follower.forget_question()
        self.leader = self.follower = None
        self._context.changed[self.state.id] = None

    def _pending_report(self) -> Report | None:
        state, fault, log = self.state, self._fault, self.log
        if self.leader:
            return self.leader.proposal or self.leader.unstored_deletion
        if self.follower and self.follower.lost_tail:
            return self.follower.lost_tail
        leads_in_vain = log is None and state.leader == self._me and len(state.replicas) > 1
        if fault and (state.has_successor(self._me) or leads_in_vain):
            counted_on = state.may_lead(self._me) or state.leader_epoch == fault.leader_epoch
            if counted_on:
                return ReplicaFault(state.id, state.leader_epoch, str(fault.error), log is None)
        if state.leader is not None:
            return None
        if log is None:
            return LogEnd(state.id, state.leader_epoch, None, 0, damaged=True) if fault else None
        if self._truncating:
            return None
        missing = self._missing or (log.was_repaired and len(state.replicas) > 1)
        end = state.id, state.leader_epoch, log.last_epoch, log.end_offset
        return LogEnd(*end, missing=missing, deleted_below=log.saved_deleted_below)

    def _label(self) -> ReplicaLabel:
        state, view = self.state, self._context.view
        places = state.id.number, state.replicas, state.min_isr
        return ReplicaLabel(self._topic, *places, view.cluster_id, view.revision)


def not_leader(context: ShardContext, state: Partition) -> NotLeader:
    name = context.view.name_of(state.id)
    if state.leader is None:
        return NotLeader(f"{name} has no leader. Run `mq cluster health` to see why.")
    return NotLeader(f"Shard {context.me.number} of node {context.me.node} does not lead {name}.")
