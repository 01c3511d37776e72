import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from mq.log.producers import Producers
from mq.replica import follower, isr
from tests.simulation import faults
from tests.simulation.mixes import AIMED, GENERAL
from tests.simulation.runs import run_seed

QUICK_SEEDS = range(1, 41)
EXERCISED = {
    "groups": ["records handled in groups", "members that lost their partitions"],
    "compaction": ["offsets compacted away", "tombstones removed"],
    "transactions": ["transactions aborted", "producers fenced", "records through the pipeline"],
}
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
    return next(filter(None, (run_seed(seed, mix_name).failure for seed in range(1, 201))))


def test_the_quick_seeds_keep_every_promise_and_meet_every_fault():
    results = [run_seed(seed, "replication") for seed in QUICK_SEEDS]
    failures = [result.failure for result in results if result.failure]
    assert not failures, "\n".join(failures)
    coverage = sum((result.coverage for result in results), Counter())
    expected = [f"fault: {fault.__name__}" for fault in faults.WEIGHTS]
    expected += ["elections by comparing logs", "truncations", "crashes with unsynced records"]
    assert [name for name in expected if not coverage[name]] == []
    assert coverage["acknowledged records"] > 50 * len(QUICK_SEEDS)


@pytest.mark.parametrize("mix_name", EXERCISED)
def test_the_first_seeds_of_a_mix_keep_every_promise(mix_name):
    results = [run_seed(seed, mix_name) for seed in range(1, 7)]
    failures = [result.failure for result in results if result.failure]
    assert not failures, "\n".join(failures)
    coverage = sum((result.coverage for result in results), Counter())
    assert [name for name in EXERCISED[mix_name] if not coverage[name]] == []


def test_a_seed_gives_one_trace_whatever_the_hash_seed_and_whatever_ran_before():
    lines = []
    for mix_name in reversed(GENERAL):
        run_seed(3, mix_name, trace=(trace := []).append)
        lines[:0] = trace
    assert any("is acknowledged" in line for line in lines)
    assert simulate("3", "--trace", hash_seed=1).stdout.splitlines() == [*lines, "No violation."]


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
    monkeypatch.setattr(follower.Follower, "forget_question", lambda follower: None)
    assert "no convergence" in first_failure("open-proposals")


def test_a_history_with_an_anomaly_fails_the_run(monkeypatch):
    monkeypatch.setattr(Producers, "check", lambda producers, header: None)
    assert "duplicate" in first_failure("diverging-logs")


def test_a_range_ends_with_a_summary():
    run = simulate("1-2", "--mix", next(iter(AIMED)))
    assert run.returncode == 0
    assert "acknowledged records" in run.stdout
    assert run.stdout.endswith("No violation.\n")


@pytest.mark.parametrize("seeds", ["9-1", "many"])
def test_a_bad_range_is_a_usage_error(seeds):
    assert simulate(seeds).returncode == 2
