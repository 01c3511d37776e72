"""One partition's leader for one leader epoch: its ISR, transactions, deletions and refusals.

Appends, the high watermark and acknowledgements are in the compiled base, `commit.pyx`.

Only the coordinator changes the ISR. The leader has at most one proposal open (`_set_proposal`):

    proposal   the high watermark waits for    until
    none       the stored ISR                  `isr.propose` finds a follower to drop or to admit,
                                               or `early_acks` must change
    open       the stored and the proposed     the partition's version rises, whether or not the
               ISR together                    coordinator agreed. A timeout proves nothing
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from mq.log import Log
from mq.protocol.control import Boundary
from mq.protocol.errors import (
    Error,
    NotEnoughReplicas,
    NotLeader,
    OffsetOutOfRange,
    StalePlacement,
    Unavailable,
)
from mq.protocol.fetch import Diverged, Position
from mq.protocol.metadata import Partition
from mq.protocol.produce import ProduceResult
from mq.protocol.replication import ProposeIsr, RecordsDeleted
from mq.protocol.settings import TopicConfig
from mq.records import BatchHeader
from mq.replica import isr, transactions
from mq.replica.commit import ACKNOWLEDGE_SECONDS, BaseLeader, FollowerProgress, Waiter, acknowledge
from mq.replica.context import ShardContext
from mq.replica.transactions import ProducerKey, Rank


class _Deletion(Waiter):
    def __init__(self, log: Log, now: float, done: Callable[[ProduceResult], None]) -> None:
        self.base_offset, self.next_offset = log.start_offset, log.deleted_below
        self.deadline = now + ACKNOWLEDGE_SECONDS
        self._done = done

    def resolve(self, result: ProduceResult) -> None:
        self._done(result)


class Leader(BaseLeader):
    def __init__(
        self,
        context: ShardContext,
        state: Partition,
        config: TopicConfig,
        log: Log,
        read_failed: Callable[[Error], None],
        may_recover_from: Callable[[Error], bool],
    ) -> None:
        super().__init__(context, state, log)
        self.config = config
        topic = context.view.topics[state.id.topic_id]
        self.internal = topic.internal
        self._partition_count, self._growths = topic.partition_count, topic.growths
        """These change only with the leader epoch."""

        self.traffic = context.metrics.traffic_of(state.id)
        self.read_failed = read_failed
        self.may_recover_from = may_recover_from
        self.proposal: ProposeIsr | None = None
        self._may_readmit = False
        """New metadata may let a follower join that has caught up already."""

        self._epoch_start = log.end_offset
        self._followers = {}
        self._awaiting_isr, self._awaiting_sync, self._awaiting_deletion = deque(), deque(), deque()
        # This replica may have missed the stored deletion. Only committed records are deleted.
        log.high_watermark = max(log.high_watermark, deleted_below := self._stored_deletion())
        log.delete_below(deleted_below)
        self.update(state, config)

    @property
    def knows_its_end(self) -> bool:
        """Until then the high watermark may be below one that readers have seen (KIP-207)."""
        return self.log.high_watermark >= self._epoch_start

    @property
    def is_idle(self) -> bool:
        """Whether `tick` can have nothing to do until the next event."""
        is_committed = self.log.high_watermark == self.log.end_offset
        waits = self._awaiting_deletion or self._has_predecessor_to_confirm
        return is_committed and not (self.proposal or self._may_readmit or waits)

    @property
    def unstored_deletion(self) -> RecordsDeleted | None:
        waiters, state = self._awaiting_deletion, self.state
        if waiters and self._stored_deletion() < waiters[-1].next_offset:
            return RecordsDeleted(state.id, state.leader_epoch, waiters[-1].next_offset)
        return None

    def update(self, state: Partition, config: TopicConfig) -> None:
        """Take in a change that leaves the leader epoch as it is."""
        self.state, self.config = state, config
        self._compacts, self._max_record_bytes = config.compacts, config.max_message_bytes
        self.meets_min_isr = isr.meets_minimum(state)
        self._is_about_to_grow = self._context.view.topics[state.id.topic_id].is_about_to_grow
        others = [node_id for node_id in state.replicas if node_id != self._context.me.node]
        with_room = isr.with_room(others, self._context.view.nodes)
        self._followers_lack_room = with_room < min(state.min_isr - 1, len(others))
        self._may_ack_early = not others or self._context.me.node in state.early_acks
        self._has_predecessor_to_confirm = not set(others).isdisjoint(state.early_acks)
        self._may_readmit = len(state.isr) < len(state.replicas)
        for node_id in others:
            self._followers.setdefault(node_id, FollowerProgress())
        for node_id, progress in self._followers.items():
            progress.is_in_isr = node_id in state.isr
        is_decided = self.proposal and state.version > self.proposal.version
        self._set_proposal(None if is_decided else self.proposal)
        self._note_cleaned_by_followers()
        if self.log.high_watermark < self.log.end_offset:
            self._leave_followers_behind()
        if self.log.ackable_offset < self.log.end_offset:
            self.log.sync()
        if not self.meets_min_isr:
            _fail(self._awaiting_isr, self._too_few_replicas(maybe_written=True))
        self.advance()

    def take_over_from(self, predecessor: "Leader") -> None:
        """Keep the writes that wait under this node's previous epoch. If they failed they would be
        sent again, and a Kafka producer without idempotence would store them twice."""
        self._awaiting_isr, predecessor._awaiting_isr = predecessor._awaiting_isr, deque()
        self._awaiting_sync, predecessor._awaiting_sync = predecessor._awaiting_sync, deque()
        predecessor.resign()

    def delete_records(self, below: int | None, resolve: Callable[[ProduceResult], None]) -> None:
        """Raise the start offset. Resolve once the store and every possible leader have it."""
        log, now = self.log, self._context.clock.monotonic()
        self.require_known_end()
        below = log.high_watermark if below is None else below
        if below > log.high_watermark:
            raise OffsetOutOfRange(
                f"{self._name()} ends at offset {log.high_watermark}, so the records below "
                f"{below} cannot be deleted. Give an offset up to its end."
            )
        if not self.meets_min_isr:
            raise self._too_few_replicas(maybe_written=False)
        log.delete_below(below)
        for progress in self._followers.values():
            progress.await_deletion(log.deleted_below, now)
        self._awaiting_deletion.append(_Deletion(log, now, resolve))
        self._context.changed[self.state.id] = None
        self.advance()

    def boundaries(self) -> tuple[Boundary, ...]:
        """Where each growth of the topic falls in this log, for as many as are final.

        A boundary is final once a later record is committed, or all replicas agree on it.
        """
        log, by_offset = self.log, {}
        for _, epoch in self._growths:
            offset = log.end_of_epoch(epoch - 1).end_offset
            if offset >= log.high_watermark and not self._is_established:
                self._await_followers()
                break
            by_offset[offset] = Boundary(epoch, offset)
        return tuple(by_offset.values())

    def require_known_end(self) -> None:
        if not self.knows_its_end:
            raise Unavailable(
                f"The new leader of {self._name()} waits for its followers. "
                "Run `mq cluster health`."
            )

    def add_to_transaction(self, producer_id: int, producer_epoch: int, round: int = 0) -> None:
        """Let a transaction write here, unless it has ended: such a write would get no marker."""
        producers, rank = self.log.producers, Rank(producer_epoch, round)
        producers.check_epoch(producer_id, producer_epoch)
        if not transactions.has_ended(rank, producers.get(producer_id)):
            self._context.added_partitions.add(self._producer_key(producer_id), rank)

    def divergence(self, position: Position) -> Diverged | None:
        """Whether the reader's log ends in records that this one lacks (KIP-101, KIP-279)."""
        if position.last_epoch is None:
            return None
        epoch, end_offset = self.log.end_of_epoch(position.last_epoch)
        if epoch == position.last_epoch and position.offset <= end_offset:
            return None
        return Diverged(epoch, end_offset)

    def end_offset_of(self, node_id: int) -> int:
        """The end of a replica's log, as far as this leader knows."""
        progress = self._followers.get(node_id)
        return progress.offset if progress else self.log.end_offset

    def checkpointed(self) -> None:
        self.advance()
        self._update_cleaned_by_all()

    def tick(self, now: float) -> None:
        """Give up on waits that have lasted too long, and on followers that lag."""
        for waiters, awaited in self._waits():
            while waiters and waiters[0].deadline <= now:
                message = f"{self._name()} waited {ACKNOWLEDGE_SECONDS:g} s for its {awaited}."
                waiters.popleft().resolve(Unavailable(message, maybe_written=True))
        self._may_readmit = False
        if self._followers:
            self._maybe_propose_isr(now)

    def resign(self) -> None:
        for waiters, _ in self._waits():
            if waiters:
                message = f"The leader of {self._name()} has changed."
                _fail(waiters, NotLeader(message, maybe_written=True))

    def _note_cleaned_by_followers(self) -> None:
        self._cleaned_by_followers = isr.cleaned_by_followers(self.state, self._followers)
        self._update_cleaned_by_all()

    def _note_deleted_by_follower(self, progress: FollowerProgress, deleted_below: int) -> None:
        if deleted_below > self.log.deleted_below:  # The store was rebuilt without that replica.
            self.log.delete_below(min(deleted_below, self.log.high_watermark))
            self._context.changed[self.state.id] = None
        if deleted_below != progress.deleted_below:
            progress.deleted_below, progress.deleting_since = deleted_below, None
            progress.await_deletion(self.log.deleted_below, self._context.clock.monotonic())

    def _acknowledge_deletions(self) -> None:
        deleted = isr.deleted_by_all(self.log.saved_deleted_below, self.awaited, self._followers)
        acknowledge(self._awaiting_deletion, min(deleted, self._stored_deletion()))

    def _update_cleaned_by_all(self) -> None:
        """Work out how far every replica has compacted, and let the followers know."""
        offset = min(self.log.cleaned_offset, self._cleaned_by_followers)
        if offset != self.log.cleaned_by_all:
            self.log.cleaned_by_all = offset
            self._context.changed[self.state.id] = None

    def _stored_deletion(self) -> int:
        """Where the deletion that the coordinator has stored ends in this log."""
        if (deletion := self.state.deletion) is None:
            return 0
        return min(deletion.offset, self.log.end_of_epoch(deletion.leader_epoch).end_offset)

    def _waits(self) -> tuple[tuple[deque[Waiter], str], ...]:
        return (
            (self._awaiting_isr, "replicas"),
            (self._awaiting_sync, "disk" if self._may_ack_early else "replicas or the store"),
            (self._awaiting_deletion, "replicas"),
        )

    def _unaware_of_growth(self) -> Error:
        return NotLeader(f"The leader of {self._name()} has yet to hear that its topic grew.")

    def _paused_for_growth(self) -> Error:
        return Unavailable(
            f"{self._name()} takes no writes until the coordinator has added partitions to its "
            "topic. If this lasts, run `mq cluster health`."
        )

    def _refuse_stale_placement(self) -> None:
        """Refuse a batch whose partition was chosen before the topic grew.

        Its producer will write the records elsewhere, so first no later leader may have the batch.
        """
        final = self.boundaries()[-1:]
        if self._growths and not (final and final[0].leader_epoch == self._growths[-1][1]):
            raise Unavailable(
                f"The leader of {self._name()} waits for its followers. Run `mq cluster health`."
            )
        raise StalePlacement(
            f"The topic of {self._name()} has grown to {self._partition_count} partitions, and no "
            "node has told this producer of them. Run `mq cluster health`."
        )

    def _await_followers(self) -> None:
        """Make a follower that never fetches in this epoch lag, even with no record to copy."""
        now = self._context.clock.monotonic()
        for progress in self._followers.values():
            if not progress.node_epoch:
                progress.fall_behind(self.log.end_offset, now)
        self._maybe_propose_isr(now)

    def _admit_to_transaction(self, header: BatchHeader, client: bytes) -> None:
        state = self.log.producers.get(header.producer_id)
        transactions.refuse_overlap(header, state)
        if header.transactional:
            added, key = self._context.added_partitions, self._producer_key(header.producer_id)
            transactions.require_added(header, state, added.rank_of(key))
            if state and state.follows_abort and state.epoch == header.producer_epoch:
                added.require_repeat(key, header, client)

    def _producer_key(self, producer_id: int) -> ProducerKey:
        return ProducerKey(self.state.id, self.state.leader_epoch, producer_id)

    def _note_transactional(self, header: BatchHeader) -> None:
        self._context.added_partitions.settle(self._producer_key(header.producer_id), header)

    def _maybe_propose_isr(self, now: float) -> None:
        if self.proposal:
            return
        state = self.state
        proposal = isr.propose(
            state,
            self._followers,
            self._context.view.nodes,
            high_watermark=self.log.high_watermark,
            epoch_start=self._epoch_start,
            deleted_below=self.log.deleted_below,
            lagging_since=now - self._context.lag_seconds,
        )
        if (early_acks := self._early_acks()) != state.early_acks:
            proposal = proposal or ProposeIsr(state.id, state.version, state.isr, {})
            proposal = replace(proposal, early_acks=early_acks)
        if proposal:
            self._set_proposal(proposal)
            self._context.changed[state.id] = None

    def _set_proposal(self, proposal: ProposeIsr | None) -> None:
        self.proposal, self.awaited = proposal, isr.awaited(self.state, proposal)
        followers = self._followers
        self._awaited_followers = [followers[each] for each in self.awaited if each in followers]

    def _early_acks(self) -> tuple[int, ...]:
        listed = self.state.early_acks
        if self._has_predecessor_to_confirm and self.knows_its_end:
            listed = isr.still_unconfirmed(self.state, self._followers)
        wants_to = self._awaiting_sync and not self._may_ack_early
        return (*listed, self._context.me.node) if wants_to else listed

    def _too_few_replicas(self, *, maybe_written: bool) -> NotEnoughReplicas:
        return NotEnoughReplicas(
            f"{self._name()} has {len(self.state.isr)} of its replicas in sync and needs "
            f"{self.state.min_isr}. Run `mq cluster health` to see which nodes to bring back.",
            maybe_written=maybe_written,
        )

    def _name(self) -> str:
        return self._context.view.name_of(self.state.id)


def _fail(waiters: deque[Waiter], error: Error) -> None:
    while waiters:
        waiters.popleft().resolve(error)
