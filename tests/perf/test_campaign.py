import math
import time

import psutil
import pytest
from msgspec.structs import replace

from perf.bounds import for_bench
from perf.campaign import Campaign
from perf.cell import Failed, Scenario
from perf.plan import steps_of
from perf.report.page import report_seconds
from perf.scenarios import CELLS, SCENARIOS
from perf.session import time_limit
from perf.warm_up import Slice, has_levelled
from tests.perf.made_up import measured, no_results, results_with


def tiny(*names, rounds=1, allowance_bytes=10**7):
    cells = (replace(CELLS[name], allowance_bytes=allowance_bytes) for name in names)
    return [Scenario("tiny", tuple(cells), seconds=0.2, rounds=rounds)]


def too_large(name, rounds=1):
    """No disk has room for it."""
    return tiny(name, rounds=rounds, allowance_bytes=10**18)[0]


@pytest.mark.parametrize(("rate", "retention"), [(50_000, "-1"), (70_000, "20833333")])
def test_a_fixed_rate_has_a_lead_in_and_retention_only_if_it_would_not_fit(rate, retention):
    cell = CELLS["required-mq"]
    load = for_bench(replace(cell.load, rate=rate, duration_seconds=30), cell.allowance_bytes)
    assert (load.duration_seconds, load.untimed_seconds) == (32, 2)
    assert load.topic_config()["retention.bytes"] == retention


def test_every_second_round_runs_backwards():
    (scenario,) = tiny("java-mq", "java-kafka", rounds=3)
    names = [step.cell.name.removeprefix("java-") for step in steps_of(scenario)]
    assert names == ["mq", "kafka", "kafka", "mq", "mq", "kafka"]


def test_the_report_is_planned_to_take_under_22_minutes():
    assert report_seconds() < 22 * 60


@pytest.mark.parametrize(
    ("rates", "compiling_percent", "levelled"),
    [
        ([50, 100, 101, 98, 102], 1, True),
        ([50, 100, 101, 98, 110], 1, False),
        ([50, 100, 101, 98, 102], 30, False),
        ([100, 100, 100], 1, False),
    ],
)
def test_a_warm_up_ends_when_the_rate_and_the_compilers_are_still(
    rates, compiling_percent, levelled
):
    assert has_levelled([Slice(rate, compiling_percent) for rate in rates]) is levelled


def test_runs_go_on_after_a_failure_are_saved_one_by_one_and_leave_nothing_behind(tmp_path):
    results, saved = no_results(), []
    before = set(psutil.Process().children())
    campaign = Campaign([too_large("ingest-mq"), *tiny("same-host-mq")], results)
    campaign.run(tmp_path, math.inf, lambda: saved.append(len(results.runs)))
    no_room, same_host = (run.outcome for run in results.runs)
    assert saved == [1, 2]
    assert "GiB are free" in no_room
    assert same_host.path == "shm"
    assert 0 < same_host.messages < 10_000
    assert any("router" in process.name for process in same_host.usage.brokers)
    assert not any(tmp_path.iterdir())
    assert set(psutil.Process().children()) <= before


def test_resuming_repeats_only_what_failed_or_is_missing(tmp_path):
    results = results_with({"ingest-mq": [measured(), "it died"]})
    Campaign([too_large("ingest-mq", rounds=3)], results).run(tmp_path, math.inf, lambda: None)
    first, *others = results.runs
    assert first.outcome == measured()
    assert [(run.round, "are free" in run.outcome) for run in others] == [(2, True), (3, True)]


def test_a_features_figures_or_its_failure_are_kept_and_only_the_failure_is_run_again(tmp_path):
    calls = []

    def broken(folder, seconds):
        calls.append(folder)
        raise Failed("it miscounted")

    (real,) = (replace(s, seconds=0.1) for s in SCENARIOS if s.name == "one-at-a-time")
    scenarios, results = [Scenario("broken", feature=broken), real], no_results()
    Campaign(scenarios, results).run(tmp_path, math.inf, lambda: None)
    first = results.features["one-at-a-time"]
    assert [(cost.unit, cost.value > 0) for cost in first.outcome] == [("ms", True)]
    Campaign(scenarios, results).run(tmp_path, math.inf, lambda: None)
    assert results.features["one-at-a-time"] is first
    assert list(results.failures()) == [("broken", 1, "it miscounted", 0)]
    assert [folder.parent for folder in calls] == [tmp_path] * 2
    assert not any(tmp_path.iterdir())


def test_a_run_that_would_end_too_late_is_not_begun(tmp_path):
    results = no_results()
    Campaign(tiny("ingest-mq"), results).run(tmp_path, time.monotonic(), lambda: None)
    assert results.runs == []


@pytest.mark.timeout(120, method="thread")
def test_a_hang_becomes_a_failure_that_says_where():
    def stuck():
        time.sleep(60)

    with pytest.raises(Failed, match="stuck"), time_limit(0.5):
        stuck()
