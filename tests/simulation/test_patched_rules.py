"""The simulator proves itself: without any one of these rules, clients come to harm."""

import pytest

from mq.client.consumer import key_order
from mq.client.consumer.group.key_order import GroupProgress
from mq.client.consumer.group.membership import GroupMembership
from mq.client.producer import partition_queue
from mq.coordinator.cluster import elections, nodes, topics
from mq.coordinator.cluster import isr as stored_isr
from mq.coordinator.groups import offsets, pending
from mq.coordinator.transactions import connections, lifecycle
from mq.log import Log, producer_state
from mq.log.compaction import progress
from mq.log.journal import replay
from mq.replica import follower, isr, transactions
from mq.replica.leader import Leader
from tests.simulation.proofs import harm_done
from tests.simulation.runs import run_seed

SEEDS = range(1, 201)
TRY_FIRST = {
    "synced-blackouts": [20, 34],
    "repeated-proposals": [10],
    "trailing-watermark": [14],
    "late-markers": [11],
    "pending-offsets": [43],
    "uneven-growth": [56],
    "missed-tombstones": [7],
}
"""By mix, seeds that have shown harm. They only save time, and go stale as the code changes."""

_CONFIGURE = Log._configure


def configure_not_to_wait(log, label):
    _CONFIGURE(log, label)
    log._acks_wait_for_sync = False


PATCHES = {
    "a replica counts only what it has synced": (
        "synced-blackouts",
        (Log, "_configure", configure_not_to_wait),
    ),
    "a start replays the journal": (
        "synced-blackouts",
        (replay, "_replay", lambda disk, folder, entries: None),
    ),
    "a transaction is synced whatever its topic asks for": (
        "unsynced-commits",
        (Log, "_note_transactional", lambda log, header: False),
    ),
    "a follower truncates by epoch, not to its high watermark": (
        "diverging-logs",
        (follower, "truncation_point", lambda log, leader: log.high_watermark),
    ),
    "a diverging fetch is not progress": (
        "diverging-logs",
        (Leader, "divergence", lambda leader, position: None),
    ),
    "the high watermark waits for a follower that may have joined": (
        "open-proposals",
        (isr, "awaited", lambda state, proposal: state.isr),
    ),
    "the high watermark waits for a follower that may not have left": (
        "open-proposals",
        (isr, "awaited", lambda state, proposal: (proposal or state).isr),
    ),
    "the ISR changes by compare-and-swap": (
        "repeated-proposals",
        (stored_isr, "is_current", lambda proposal, partition: True),
    ),
    "a follower catches up before it joins": (
        "trailing-watermark",
        (isr, "has_caught_up", lambda progress, high_watermark, epoch_start: True),
    ),
    "a follower reaches the epoch's start before it joins": (
        "trailing-watermark",
        (isr, "has_caught_up", lambda progress, watermark, _: progress.offset >= watermark),
    ),
    "a fetch from before a restart admits nobody": (
        "stale-progress",
        (stored_isr, "may_join", lambda node, caught_up_in_epoch: node.alive),
    ),
    "nothing commits below the minimum ISR": (
        "too-few-replicas",
        (isr, "meets_minimum", lambda state: True),
    ),
    "restoring the minimum clears the eligible set": (
        "too-few-replicas",
        (stored_isr, "eligible_after", lambda old, new: tuple({*old.isr, *old.eligible} - {*new})),
    ),
    "an unclean return disqualifies": (
        "blackouts",
        (nodes, "is_clean_return", lambda registration, node: True),
    ),
    "recovery waits for all of the last full ISR": (
        "blackouts",
        (elections, "awaited", lambda partition, ends: ()),
    ),
    "recovery elects the log that reaches furthest": (
        "blackouts",
        (elections, "reach", lambda end: 0),
    ),
    "a partition refuses the writes of a transaction that has ended": (
        "late-writes",
        (producer_state, "refuse_old_epoch", lambda producer_id, epoch, state: None),
    ),
    "a late commit or abort leaves the next transaction alone": (
        "late-ends",
        (lifecycle, "is_current", lambda entry, number: True),
    ),
    "a Kafka producer's newer connection fences its older ones": (
        "late-kafka-ends",
        (connections, "refuse_older", lambda name, connected_at, newest_at: None),
    ),
    "a late marker leaves the next transaction of its epoch alone": (
        "late-markers",
        (transactions, "repeated_marker", lambda marker, state: None),
    ),
    "a former owner's transaction cannot commit offsets": (
        "former-owners",
        (offsets, "require_ownership", lambda context, committed: None),
    ),
    "a new owner waits for the offsets of a decided transaction": (
        "pending-offsets",
        (pending.PendingOffsetIndex, "must_wait", lambda index, group, member_key: False),
    ),
    "a partition's later records wait for its parents": (
        "late-growth",
        (key_order, "barriers", lambda topic, passed: [None] * len(passed)),
    ),
    "a member waits for the parents that others own": (
        "waiting-members",
        (
            GroupProgress,
            "growths_passed",
            lambda _, *asked: key_order.ReadProgress(False).growths_passed(*asked),
        ),
    ),
    "a leader refuses what was placed before the growth": (
        "late-growth",
        (Leader, "_refuse_stale_placement", lambda leader: None),
    ),
    "every leader pauses before any hears of the growth": (
        "uneven-growth",
        (topics, "pause_writes", lambda draft, topic: None),
    ),
    "a producer settles the batches in doubt before it places them again": (
        "open-boundaries",
        (partition_queue, "has_doubt", lambda batches: False),
    ),
    "a static member's successor waits until it can hand out no more": (
        "takeovers",
        (GroupMembership, "_is_dead", lambda membership, member_id: True),
    ),
    "a tombstone stays until every replica has compacted past it": (
        "missed-tombstones",
        (progress, "known_to_all", lambda aged_offset, cleaned_by_all: aged_offset),
    ),
}


@pytest.mark.parametrize("rule", PATCHES)
def test_records_are_harmed_unless(rule, monkeypatch):
    mix_name, patch = PATCHES[rule]
    with monkeypatch.context() as patched:
        patched.setattr(*patch)
        seeds = [*TRY_FIRST.get(mix_name, ()), *SEEDS]
        seed = next((seed for seed in seeds if harm_done(seed, mix_name)), None)
    assert seed is not None, "no seed shows any harm"
    assert run_seed(seed, mix_name).failure is None
