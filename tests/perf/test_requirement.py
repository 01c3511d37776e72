import pytest

from perf import requirement
from perf.results import Attempt


def searched(briefly, for_long):
    """Against a cluster that holds up to these rates."""

    def attempt(rate, seconds):
        holds = rate <= (for_long if seconds == 30 else briefly)
        return Attempt(rate, seconds, 5.0, None if holds else "too slow")

    return requirement.search(attempt, 50_000, 30)


@pytest.mark.parametrize("rate", requirement.LADDER)
def test_the_search_finds_the_highest_rate_that_holds(rate):
    found = searched(rate, rate)
    assert requirement.highest(found, 30).rate == rate
    assert requirement.verdict(found, 30).startswith("PASS" if rate == 1_000_000 else "FAIL")
    assert [each.seconds for each in found].count(30) == 1


def test_a_rate_that_holds_only_briefly_does_not_pass():
    assert requirement.verdict(searched(10**6, 800_000), 30) == (
        "FAIL: the highest rate that held for 30 s was 750,000 msg/s, at p99 5.0 ms."
    )


def test_the_last_whole_run_falls_back_to_the_first_rate():
    whole = [each.rate for each in searched(280_000, 60_000) if each.seconds == 30]
    assert whole == [280_000, 200_000, 50_000]


def test_the_search_ends_when_nothing_holds():
    verdict = requirement.verdict(searched(0, 0), 30)
    assert verdict == "FAIL: no rate held for 30 s, down to 2,000 msg/s."


def test_one_narrow_miss_does_not_end_the_climb():
    tails_ms = iter([25, 5, 5, 25, 25, 5])

    def attempt(rate, seconds):
        p99_ms = next(tails_ms)
        return Attempt(rate, seconds, p99_ms, None if p99_ms < 20 else "too slow")

    assert requirement.highest(requirement.search(attempt, 50_000, 30), 30).rate == 70_000
