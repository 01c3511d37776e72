import pytest

from tests.history.checker import Kind
from tests.history.groups import Member, Moment, check_group
from tests.history.history import History, tag

INSTANT = 0.1


def kinds(commit, *stories):
    """A story is one member's events on a partition of four records: (what, asked at[, got at])."""
    history, members = History(), []
    for offset in range(4):
        history.final.read(0, offset, tag(offset))
    for number, story in enumerate(stories):
        members.append(member := Member(history, f"member {number}"))
        for what, asked_at, *got_at in story:
            moment = Moment(asked_at, *got_at or [asked_at + INSTANT])
            if what == "assign":
                member.assign(0, moment)
            elif what == "release":
                member.release(0)
            else:
                member.handle(0, what, tag(what), moment)
    return {anomaly.kind for anomaly in check_group(history, members, commit)}


FIRST = [("assign", 0), (0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("offsets", "after", "before"),
    [
        ([2, 3], set(), set()),
        ([1, 2, 3], set(), {Kind.REPEATED}),
        ([3], {Kind.SKIPPED}, set()),
        ([2], {Kind.SKIPPED}, set()),
    ],
)
def test_committing_after_may_only_repeat_and_before_may_only_skip(offsets, after, before):
    second = [("assign", 10), *((offset, 11 + offset) for offset in offsets)]
    assert kinds("after", FIRST, second) == after
    assert kinds("before", FIRST, second) == before


def test_a_member_that_is_handed_a_record_after_its_successor_began_is_a_second_owner():
    second = [("assign", 10), (2, 11), (3, 12)]
    assert kinds("after", [*FIRST, (2, 20)], second) == {Kind.TWO_OWNERS}
    assert kinds("after", [*FIRST, ("assign", 20), (3, 21)], second) == set()


def test_a_pause_between_asking_and_looking_at_the_clock_proves_nothing():
    second = [("assign", 10), (2, 11), (3, 30)]
    assert kinds("after", [*FIRST, (2, 3, 20)], second) == set()
    assert kinds("after", FIRST, [("assign", 3, 20)], second) == set()


def test_a_record_of_a_partition_that_was_given_up_is_an_anomaly():
    assert kinds("before", [*FIRST, ("release", 3), (2, 4)]) == {Kind.TWO_OWNERS}
