import runpy
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from msgspec.structs import replace

from mq.sizing import costs
from perf import results
from perf.cell import Cost, Failed
from perf.process import ROOT
from perf.report import capacity, page
from perf.report.goals import Verdict, goals
from perf.results import FeatureRun
from perf.scenarios import CELLS
from tests.perf.made_up import measured, no_results, results_with


def finding(outcomes, work):
    return next(
        goal.finding for goal in goals(results_with(outcomes)) if goal.work.startswith(work)
    )


@pytest.mark.parametrize(
    ("rates", "expected"),
    [([10, 125, 900], (Verdict.MET, "1.25×")), ([10, 124, 900], (Verdict.MISSED, "1.24×"))],
)
def test_a_goal_is_judged_by_the_medians_of_both_defaults(rates, expected):
    outcomes = {
        "listener-mq": [measured(rate) for rate in rates],
        "listener-mq-unsynced": [measured(999)],
        "listener-kafka": [measured(100)],
        "listener-kafka-synced": [measured(1)],
    }
    assert finding(outcomes, "200 connections") == expected


def test_a_peer_that_failed_is_not_beaten():
    outcomes = {"java-mq": [measured()], "java-kafka": ["it died"]}
    assert finding(outcomes, "Kafka's Java producer").verdict is Verdict.UNMEASURED
    assert "| java-kafka | 1 | it died |" in page.text(results_with(outcomes))


def test_mq_misses_a_goal_whose_runs_all_failed():
    assert finding({"aio-mq": ["it died"]}, "200 waiting").verdict is Verdict.MISSED


@pytest.mark.parametrize(("held", "verdict"), [(True, Verdict.MET), (False, Verdict.MISSED)])
def test_a_low_p99_counts_only_at_a_rate_that_held(held, verdict):
    runs = [measured(100_000, p99_ms=5, held=held)]
    outcomes = {"replay-mq": runs, "required-mq": runs}
    assert finding(outcomes, "Live p99").verdict is verdict
    assert finding(outcomes, "Keys over 64").verdict is verdict


@pytest.mark.parametrize(
    ("kafka", "device", "verdict"),
    [(500, 9000, Verdict.MET), (900, 1100, Verdict.MET), (900, 1200, Verdict.MISSED)],
)
def test_ingest_may_meet_either_kafka_or_the_device(kafka, device, verdict):
    rates = {"ingest-mq": 1000, "ingest-kafka": kafka, "device": device}
    outcomes = {name: [measured(rate)] for name, rate in rates.items()}
    assert finding(outcomes, "Ingest").verdict is verdict


def test_a_large_node_is_capped_by_its_busiest_thread():
    text = page.text(results_with({"router-16k-mq": [measured(400_000, router=100)]}))
    assert "| Router | 40.0 | 20.0 | 800,000 msg/s | **missed** |" in text


def test_the_page_and_mq_plan_get_the_same_costs(tmp_path):
    found = results_with({"keyed-costs-mq": [measured(50_000, router=20, shard=100)]})
    assert "The brokers need **24 cores**" in page.text(found)
    capacity.save_costs(found, file := Path(shutil.copy(costs.__file__, tmp_path)))
    saved = asdict(runpy.run_path(file)["MEASURED"])
    assert saved == {"router_microseconds": 4, "shard_microseconds": 20, "write_amplification": 2}


def test_mq_plan_has_the_costs_of_the_saved_results():
    assert capacity.costs_of(results.load(ROOT / "perf" / "results.json")) in (costs.MEASURED, None)


def test_every_cell_has_a_place_on_the_page_and_any_may_be_missing():
    usual = {name: [measured()] for name in CELLS}
    text = page.text(results_with(usual))
    assert "not measured" not in text
    for name in CELLS:
        assert page.text(results_with(usual | {name: []})) != text
    assert "Of 16 goals: 16 not measured." in page.text(no_results())


def test_the_page_says_which_figures_a_later_commit_gave():
    found = results_with({name: [measured()] for name in CELLS})
    found.sittings += [replace(found.sittings[0], versions={"mq": name}) for name in ("def", "fed")]
    for name in "replay-mq", "replay-mq-unsynced", "device":
        found.add(replace(found.runs_of(name)[0], sitting=found.sitting))
    first, later = (line for line in page.text(found).splitlines() if "Some CPU" in line)
    assert first.startswith("| All but those named here |")
    assert first.endswith("| mq abc |")
    assert later.startswith("| `replay`, `device` |")
    assert later.endswith("| mq fed |")


@pytest.mark.parametrize("work", ["listener", "java", "cold"])
def test_the_cells_of_a_kafka_client_differ_only_in_their_broker_and_its_sync(work):
    ours, theirs = CELLS[f"{work}-mq"], CELLS[f"{work}-kafka"]
    assert replace(ours, system=theirs.system, synced=False) == theirs
    assert "flush.messages" not in ours.load.config
    assert CELLS[f"{work}-mq-unsynced"].load.config["flush.messages"] == "-1"
    assert CELLS[f"{work}-kafka-synced"].load.config["flush.messages"] == "1"


def test_results_are_read_as_they_were_saved_and_another_version_is_refused(tmp_path):
    saved, file = (
        results_with({"java-mq": [measured(p99_ms=3), "it died"]}),
        tmp_path / "results.json",
    )
    saved.save(file)
    assert results.load(file) == saved
    saved.version = 99
    saved.save(file)
    with pytest.raises(Failed, match="version 99"):
        results.load(file)


def test_a_features_figure_is_judged_by_its_own_goal():
    results = results_with({"java-mq": [measured()]})
    costs = (
        Cost("Quick enough", 19.96, "ms", at_most=20),
        Cost("Too slow", 84.2, "%", at_least=85),
        Cost("Only shown", 1234.4, "a second"),
    )
    results.features["takeover"] = FeatureRun(results.runs[0].began, costs)
    text = page.text(results)
    assert "| `takeover` | Quick enough | 20 ms | 20 ms at most | met |" in text
    assert "| Too slow | 84.2% | 85% or more | **missed** |" in text
    assert "| Only shown | 1,234 a second |  |  |" in text
