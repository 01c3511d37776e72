import pytest

from perf import requirement
from perf.results import Attempt, Requirement


def searched(briefly, for_long):
    """Against a cluster that holds up to these rates."""

    def attempt(rate, seconds):
        holds = rate <= (for_long if seconds == 30 else briefly)
        return Attempt(rate, seconds, 5.0, None if holds else "too slow")

    return Requirement("", 30, tuple(requirement.search(attempt, 30)))


@pytest.mark.parametrize("rate", requirement.LADDER)
def test_the_search_finds_the_highest_rate_that_holds(rate):
    found = searched(rate, rate)
    assert requirement.highest(found).rate == rate
    assert requirement.verdict(found).startswith("PASS" if rate == 1_000_000 else "FAIL")
    assert len(found.attempts) <= 6


def test_a_rate_that_holds_only_briefly_does_not_pass():
    assert requirement.verdict(searched(10**6, 600_000)) == (
        "FAIL: the highest rate that held for 30 s was 550,000 msg/s, at p99 5.0 ms."
    )


def test_the_search_ends_when_nothing_holds():
    assert (
        requirement.verdict(searched(0, 0)) == "FAIL: no rate held for 30 s, down to 5,000 msg/s."
    )
