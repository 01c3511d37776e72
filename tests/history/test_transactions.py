import pytest

from tests.history.checker import Kind, check
from tests.history.history import History, Outcome, tag
from tests.history.transactions import Transaction, check_pipeline, check_transactions

COMMITTED, ABORTED = Outcome.ACKNOWLEDGED, Outcome.FAILED
ALL, HALF, NOTHING = [0, 1], [1], []


def judge(outcome, live, final):
    """A transaction of two sends, each of which goes to the partition of its number."""
    history = History()
    sends = history.add_producer()
    transaction = Transaction("it", [sends.invoke(), sends.invoke()], outcome)
    for reads, seen in (history.add_consumer("live"), live), (history.final, final):
        for send in seen:
            reads.read(send, 0, tag(send))
    found = [anomaly.kind for anomaly in check_transactions(history, [transaction])]
    assert found or not check(history)
    return found


@pytest.mark.parametrize(
    ("live", "final", "found"),
    [
        (ALL, ALL, []),
        (HALF, ALL, []),
        (NOTHING, HALF, [Kind.TORN]),
        (ALL, HALF, [Kind.TORN]),
        (NOTHING, NOTHING, [Kind.LOST]),
        (ALL, NOTHING, [Kind.LOST]),
    ],
)
def test_a_committed_transaction_is_all_there(live, final, found):
    assert judge(COMMITTED, live, final) == found


@pytest.mark.parametrize(("live", "final"), [(HALF, NOTHING), (NOTHING, HALF), (ALL, ALL)])
def test_nobody_reads_any_of_an_aborted_transaction(live, final):
    assert judge(ABORTED, live, final) == [Kind.ABORTED_READ]
    assert judge(ABORTED, NOTHING, NOTHING) == []


@pytest.mark.parametrize("outcome", [Outcome.UNKNOWN, Outcome.PENDING])
@pytest.mark.parametrize(
    ("live", "final", "found"),
    [
        (HALF, ALL, []),
        (NOTHING, NOTHING, []),
        (NOTHING, HALF, [Kind.TORN]),
        (HALF, NOTHING, [Kind.ABORTED_READ]),
    ],
)
def test_a_transaction_of_unknown_outcome_is_all_or_nothing(outcome, live, final, found):
    assert judge(outcome, live, final) == found


def test_an_empty_transaction_is_not_lost():
    assert check_transactions(History(), [Transaction("it", [], COMMITTED)]) == []


@pytest.mark.parametrize(
    ("outputs", "found"),
    [
        ([2, 0, 1], []),
        ([0, 2], [Kind.SKIPPED]),
        ([0, 1, 1, 2], [Kind.REPEATED]),
        ([0, 0, 2], [Kind.SKIPPED, Kind.REPEATED]),
        ([0, 1, 2, 3], [Kind.PHANTOM]),
    ],
)
def test_a_pipeline_has_every_input_in_its_output_exactly_once(outputs, found):
    assert [anomaly.kind for anomaly in check_pipeline([0, 1, 2], outputs)] == found
