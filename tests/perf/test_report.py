import pytest
from msgspec.structs import replace

from perf import results
from perf.cell import Cost, Failed
from perf.report import page
from perf.report.goals import Verdict, goals
from perf.results import FeatureRun
from perf.scenarios import CELLS, SCENARIOS
from tests.perf.made_up import measured, results_with


def finding(outcomes, work, target=""):
    found = goals(results_with(outcomes))
    return next(g.finding for g in found if g.work.startswith(work) and target in g.target)


@pytest.mark.parametrize(
    ("rates", "expected"),
    [([10, 200, 900], ("2.00×", Verdict.MET)), ([10, 199, 900], ("1.99×", Verdict.MISSED))],
)
def test_a_goal_is_judged_by_medians(rates, expected):
    outcomes = {"mq": [measured(rate) for rate in rates], "kafka-confluent": [measured(100)]}
    assert finding(outcomes, "Ingest", "confluent") == expected


def test_a_peer_that_failed_is_not_beaten():
    outcomes = {"mq": [measured()], "kafka-confluent": ["it died"]}
    assert finding(outcomes, "Ingest", "confluent").verdict is Verdict.UNMEASURED
    assert "| kafka-confluent | 1 | it died |" in page.text(results_with(outcomes))


def test_mq_misses_a_goal_whose_runs_all_failed():
    assert finding({"mq-shm-1m": ["it died"]}, "1,000,000").verdict is Verdict.MISSED


@pytest.mark.parametrize(("held", "verdict"), [(True, Verdict.MET), (False, Verdict.MISSED)])
def test_a_low_p99_counts_only_at_a_rate_that_held(held, verdict):
    ours, theirs = [measured(p99_ms=5, held=held)], [measured(p99_ms=9, held=True)]
    outcomes = {"mq-keyed-200k": ours, "mq-1-at-50": ours, "kafka-1-at-50": theirs}
    assert finding(outcomes, "The same keys").verdict is verdict
    assert finding(outcomes, "p99 at half").verdict is verdict


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [([990, 995], Verdict.MET), ([900, 1000], Verdict.UNCLEAR), ([900, 950], Verdict.MISSED)],
)
def test_the_cost_of_metrics_is_judged_only_where_the_runs_agree(rates, verdict):
    outcomes = {"mq-metrics": [measured(rate) for rate in rates], "mq-plain": [measured(1000)]}
    assert finding(outcomes, "Ingest with metrics").verdict is verdict


def test_the_page_prints_a_loss_beside_a_win():
    outcomes = {"mq": [measured(500)], "kafka-java": [measured(1000)], "nats": [measured(100)]}
    text = page.text(results_with(outcomes))
    assert "**0.50×, slower**" in text
    assert "5.00×, faster" in text


@pytest.mark.parametrize(
    ("router", "limit"),
    [(50, "2,000,000 msg/s, by the router"), (1, "50,000,000 msg/s, by the shards")],
)
def test_a_large_node_saturates_at_its_busiest_core(router, limit):
    assert limit in page.text(results_with({"mq": [measured(10**6, router=router, shard=60)]}))


def test_every_cell_has_a_place_on_the_page():
    def outcome(number):
        return [measured(100_000 * number, p99_ms=number, held=True, ready_seconds=number)]

    usual = {name: outcome(1) for name in CELLS}
    text = page.text(results_with(usual))
    assert "not measured" not in text
    assert [
        name for name in CELLS if page.text(results_with(usual | {name: outcome(2)})) == text
    ] == []


def test_the_page_says_which_figures_a_later_commit_gave():
    found = results_with({name: [measured(ready_seconds=1)] for name in CELLS})
    found.sittings += [replace(found.sittings[0], versions={"mq": name}) for name in ("def", "fed")]
    for name in "cold-java-mq", "cold-java-kafka", "nats", "small":
        found.add(replace(found.runs_of(name)[0], sitting=found.sitting))
    first, later = (line for line in page.text(found).splitlines() if "Some CPU" in line)
    assert first.startswith("| All but those named here |")
    assert first.endswith("| mq abc |")
    assert later.startswith("| `listener-cold`, `nats`, `small` |")
    assert later.endswith("| mq fed |")


def test_the_cells_of_a_kafka_client_differ_only_in_their_broker():
    cells = [cell for each in SCENARIOS if "listener" in each.name for cell in each.cells]
    assert cells
    for ours, theirs in zip(cells[::2], cells[1::2], strict=True):
        assert (ours.broker.variant, theirs.broker) == ("listener", CELLS["kafka-java"].broker)
        assert replace(ours, name=theirs.name, broker=theirs.broker) == theirs


def test_results_are_read_as_they_were_saved_and_another_version_is_refused(tmp_path):
    saved, file = results_with({"mq": [measured(p99_ms=3), "it died"]}), tmp_path / "results.json"
    saved.save(file)
    assert results.load(file) == saved
    saved.version = 99
    saved.save(file)
    with pytest.raises(Failed, match="version 99"):
        results.load(file)


def test_a_features_figure_is_judged_by_its_own_goal():
    results = results_with({"mq": [measured()]})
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
