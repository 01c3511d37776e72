import math
import time

import psutil
import pytest
from msgspec.structs import replace

from perf.campaign import Campaign
from perf.cell import Failed, Scenario
from perf.plan import expected_seconds, steps_of
from perf.scenarios import CELLS, SCENARIOS
from perf.session import time_limit
from tests.perf.made_up import measured, no_results, results_with


def tiny(*names, rounds=1):
    """A rate bounds the disk that a run asks for. Where it is a share, it comes later."""
    cells = [CELLS[name] for name in names]
    small = [c if c.share else replace(c, load=replace(c.load, rate=1000)) for c in cells]
    return [Scenario("tiny", tuple(small), seconds=0.2, rounds=rounds)]


def test_every_second_round_runs_backwards():
    (scenario,) = tiny("mq", "kafka-java", rounds=3)
    names = [step.cell.name for step in steps_of(scenario)]
    assert names == ["mq", "kafka-java", "kafka-java", "mq", "mq", "kafka-java"]


def test_the_report_takes_under_80_minutes_and_measures_each_peak_before_its_shares():
    steps = [step for scenario in SCENARIOS for step in steps_of(scenario)]
    assert sum(expected_seconds(steps)) < 80 * 60
    names = [step.cell.name for step in steps]
    for at, step in enumerate(steps):
        if step.cell.share:
            assert set(step.cell.share.of) <= set(names[:at]) - set(names[at:])


def test_runs_go_on_after_a_failure_are_saved_one_by_one_and_leave_nothing_behind(tmp_path):
    results, saved = results_with({"kafka-java": [measured(2000)]}), []
    before = set(psutil.Process().children())
    campaign = Campaign(tiny("mq-3-at-50", "mq-1-at-50", "mq-shm"), results)
    campaign.run(tmp_path, math.inf, lambda: saved.append(len(results.runs)))
    _, no_peak, half, same_host = results.runs
    assert saved == [2, 3, 4]
    assert "kafka-java-3" in no_peak.outcome
    assert half.cell.load.rate == 1000
    assert half.outcome.messages == half.outcome.latency.count == 200
    assert (half.outcome.path, same_host.outcome.path) == ("tcp", "shm")
    assert any("router" in process.name for process in half.outcome.usage.brokers)
    assert not any(tmp_path.iterdir())
    assert set(psutil.Process().children()) <= before


def test_resuming_repeats_only_what_failed_or_is_missing(tmp_path):
    results = results_with({"mq-3-at-50": [measured(), "it died"]})
    Campaign(tiny("mq-3-at-50", rounds=3), results).run(tmp_path, math.inf, lambda: None)
    first, *others = results.runs
    assert first.outcome == measured()
    assert [(run.round, "no figure" in run.outcome) for run in others] == [(2, True), (3, True)]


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
    Campaign(tiny("mq"), results).run(tmp_path, time.monotonic(), lambda: None)
    assert results.runs == []


@pytest.mark.timeout(120, method="thread")
def test_a_hang_becomes_a_failure_that_says_where():
    def stuck():
        time.sleep(60)

    with pytest.raises(Failed, match="stuck"), time_limit(0.5):
        stuck()
