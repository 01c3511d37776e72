import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from mq.client.consumer.group.committer import Committer
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.coordinator.transactions import lifecycle
from mq.protocol.wire import Kind
from mq.records import set_producer
from mq.replica import isr
from mq.replica.host import ReplicaHost
from tests.protocol import shard_side
from tests.simulation import faults
from tests.simulation.mixes import AIMED, GENERAL
from tests.simulation.runs import run_seed

SEEDS = range(1, 201)
QUICK = {
    "replication": (
        30,
        [f"fault: {fault.__name__}" for fault in faults.WEIGHTS]
        + ["elections by comparing logs", "truncations", "crashes with unsynced records"]
        + ["acknowledged records"],
    ),
    "groups": (3, ["records handled in groups", "members that lost their partitions"]),
    "compaction": (4, ["offsets compacted away", "tombstones removed"]),
    "transactions": (3, ["transactions aborted", "records through the pipeline"]),
    "deletions": (3, ["deletions confirmed"]),
    "growth": (3, ["growths", "records handled in groups"]),
    "moves": (3, ["plans done", "plans cancelled", "nodes removed", "takeovers during a plan"]),
}
"""By mix: the fewest seeds to run, and what must have happened before it may stop."""

PROJECT = Path(__file__).parents[2]


def simulate(*arguments, hash_seed=0):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=PROJECT,
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
    )


def first_failure(mix_name):
    return next(filter(None, (run_seed(seed, mix_name).failure for seed in SEEDS)))


@pytest.mark.parametrize("mix_name", GENERAL)
def test_the_first_seeds_keep_every_promise_and_exercise_their_mix(mix_name):
    least_seeds, expected = QUICK[mix_name]
    coverage = Counter()
    for seed in SEEDS:
        result = run_seed(seed, mix_name)
        assert result.failure is None, result.failure
        coverage += result.coverage
        missing = [name for name in expected if not coverage[name]]
        if seed >= least_seeds and not missing:
            break
    assert missing == []


def test_a_seed_gives_one_trace_whatever_the_hash_seed_and_whatever_ran_before():
    lines = []
    for mix_name in reversed(GENERAL):
        run_seed(4, mix_name, trace=(trace := []).append)
        lines[:0] = trace
    assert any("is acknowledged" in line for line in lines)
    assert simulate("4", "--trace", hash_seed=1).stdout.splitlines() == [*lines, "No violation."]


def test_tracing_does_not_change_a_run():
    traced = run_seed(4, "compaction", trace=lambda line: None)
    assert traced.coverage == run_seed(4, "compaction").coverage


def test_a_failure_gives_the_command_that_replays_it(monkeypatch):
    monkeypatch.setattr(isr, "meets_minimum", lambda state: True)
    failure = first_failure("too-few-replicas")
    seed = failure.split()[1]
    assert "lacks committed records" in failure
    assert failure.endswith(f"scripts/simulate {seed} --mix too-few-replicas --trace")
    assert run_seed(int(seed), "too-few-replicas", trace=lambda line: None).failure == failure


def test_a_cluster_that_does_not_recover_fails_the_run(monkeypatch):
    monkeypatch.setattr(isr, "has_caught_up", lambda progress, high_watermark, epoch_start: False)
    assert "no convergence" in first_failure("open-proposals")


def test_a_history_with_an_anomaly_fails_the_run(monkeypatch):
    def without_idempotence(host, client, header, body, serve=ReplicaHost.request):
        if header.kind is Kind.PRODUCE:
            for _, batch in shard_side.decode_produce(body).batches:
                set_producer(batch, -1, -1, -1)
        serve(host, client, header, body)

    monkeypatch.setattr(ReplicaHost, "request", without_idempotence)
    assert "duplicate" in first_failure("diverging-logs")


def test_a_group_that_commits_unfinished_records_fails_the_run(monkeypatch):
    monkeypatch.setattr(
        UnfinishedRecords, "first_unfinished", lambda _, partition: partition.position
    )
    assert "nobody handled" in first_failure("busy-members-after")


def test_a_group_that_hands_out_records_before_their_commit_fails_the_run(monkeypatch):
    def send_late(committer, send=Committer._send_queued):
        due = committer._session.now + 0.3
        while committer._session.now < due:
            yield due
        yield from send(committer)

    monkeypatch.setattr(Committer, "is_clear", True)
    monkeypatch.setattr(Committer, "_send_queued", send_late)
    assert "was handled again" in first_failure("busy-members-before")


def test_transactions_keep_their_promises_while_epochs_overflow(monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_TRANSACTION_EPOCH", 1)
    result = run_seed(1, "late-writes")
    assert result.failure is None
    assert result.coverage["transactions committed"] > 4


def test_a_range_ends_with_a_summary():
    run = simulate("1-2", "--mix", next(iter(AIMED)))
    assert run.returncode == 0
    assert "acknowledged records" in run.stdout
    assert run.stdout.endswith("No violation.\n")


@pytest.mark.parametrize("seeds", ["9-1", "many"])
def test_a_bad_range_is_a_usage_error(seeds):
    assert simulate(seeds).returncode == 2
