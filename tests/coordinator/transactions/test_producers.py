"""Transactions without offsets: tickets, adding partitions, markers, fencing, timeouts and
takeovers."""

import pytest
from msgspec.structs import replace

from mq.coordinator.transactions import lifecycle, records
from mq.protocol import transactions as limits
from mq.protocol.errors import (
    Busy,
    Fenced,
    InvalidConfig,
    MessageTooLarge,
    NotCoordinator,
    NotEnrolled,
    TransactionAborted,
    UnsupportedVersion,
)
from mq.protocol.transactions import AbortTransaction, IdInUse, InitProducer, ListTransactions
from tests.coordinator.transactions.stage import Stage


@pytest.fixture
def stage():
    return Stage()


def test_readers_see_a_whole_commit_by_the_time_it_is_answered_and_nothing_of_an_abort(stage):
    producer = stage.producer()
    for value, commit in ((b"aborted", False), (b"committed", True)):
        producer.send(value, 0)
        producer.send(value, 1)
        assert stage.results(0) == stage.results(1) == []
        assert producer.end(commit) == value.decode()
    assert stage.results(0) == stage.results(1) == [b"committed"]
    assert stage.states() == []


@pytest.mark.parametrize("commit", [True, False])
def test_a_late_write_or_added_partition_cannot_reach_the_next_transaction(stage, commit):
    producer = stage.producer()
    producer.send(b"first")
    old, adding = producer.ticket, producer.adding(1)
    producer.end(commit)
    assert isinstance(producer.write(b"late", sequence=1, ticket=old), Fenced)
    with pytest.raises(TransactionAborted):
        stage.ask(adding)
    producer.send(b"second")
    producer.end()
    assert stage.results() == [b"first"] * commit + [b"second"]


@pytest.mark.parametrize("commit", [True, False])
def test_a_late_end_gets_the_true_outcome_and_leaves_the_next_transaction_open(stage, commit):
    producer = stage.producer()
    producer.send(b"first")
    late = [producer.ending(True), producer.ending(False)]
    outcome = producer.end(commit)
    producer.send(b"second")
    assert [stage.ask(request).outcome for request in late] == [outcome, outcome]
    assert stage.states() == ["open"]
    producer.end()
    assert stage.ask(late[0]).outcome == "unknown"


def test_a_leader_hears_of_an_added_partition_only_once_it_is_durable(stage):
    producer = stage.producer()
    stage.unreachable = {"__transactions"}
    call = stage.submit(producer.adding(0))
    assert call.result is None
    assert isinstance(producer.write(b"early"), NotEnrolled)
    stage.unreachable = set()
    stage.wait(1.5)
    assert call.result.missed == ()
    assert producer.write(b"in time") == 0


def test_the_reply_to_adding_names_the_partitions_whose_leaders_missed_it(stage):
    producer, stage.unreachable = stage.producer(), {"results"}
    assert stage.ask(request := producer.adding(0, 99)).missed == request.partitions


def test_no_marker_is_written_before_the_decision_is_durable(stage):
    producer = stage.producer()
    producer.send(b"undecided")
    stage.unreachable = {"__transactions"}
    call = stage.submit(producer.ending())
    stage.wait(0.5)
    assert (call.result, stage.results()) == (None, [])
    stage.unreachable = set()
    stage.take_over()
    assert (stage.states(), producer.end(False), stage.results()) == (["open"], "aborted", [])


def test_markers_are_retried_and_the_next_transaction_waits_for_them(stage):
    producer = stage.producer()
    producer.send(b"slow")
    stage.unreachable = {"results"}
    ended = stage.ask(producer.ending())
    assert (producer.hear(ended), ended.finished) == ("committed", False)
    assert stage.states() == ["committing"]
    with pytest.raises(Busy):
        stage.ask(producer.adding(1))
    stage.unreachable = set()
    stage.wait(1.5)
    assert (stage.results(), stage.states()) == ([b"slow"], [])


def test_a_deleted_topic_needs_no_marker(stage):
    producer = stage.producer()
    producer.send(b"gone")
    stage.delete_topic("results")
    assert stage.ask(producer.ending()).finished


@pytest.mark.parametrize("commit", [True, False])
def test_a_new_coordinator_finishes_what_was_decided(stage, commit):
    producer = stage.producer()
    producer.send(b"decided")
    stage.unreachable = {"results"}
    stage.submit(request := producer.ending(commit))
    stage.term, stage.unreachable = None, set()
    stage.take_over()
    assert (stage.results(), stage.states()) == ([b"decided"] * commit, [])
    assert stage.ask(request).outcome == ("committed" if commit else "aborted")


def test_back_to_back_transactions_add_without_a_write_and_a_successor_still_marks_them(stage):
    producer = stage.producer()
    for value in (b"1", b"2"):
        producer.send(value)
        producer.end()
    stage.unreachable = {"__transactions"}
    producer.send(b"3")
    assert stage.submit(producer.adding(1)).result is None
    stage.term, stage.unreachable = None, set()
    stage.take_over()
    assert (stage.states(), stage.results()) == (["open"], [b"1", b"2"])
    assert (producer.end(), stage.results()) == ("committed", [b"1", b"2", b"3"])


def test_an_unused_reservation_lapses(stage):
    producer = stage.producer()
    for value in (b"1", b"2"):
        producer.send(value)
        producer.end()
    stage.wait(0.5)
    stage.take_over()
    assert stage.states() == []


def test_a_second_producer_fences_the_first_and_aborts_its_transaction(stage):
    first = stage.producer()
    first.send(b"zombie")
    second = stage.producer()
    assert isinstance(first.write(b"zombie", sequence=1), Fenced)
    for request in (first.adding(1), first.ending()):
        with pytest.raises(Fenced) as raised:
            stage.ask(request)
        assert not raised.value.maybe_written
    second.send(b"live")
    assert (second.end(), stage.results()) == ("committed", [b"live"])


def test_a_fenced_producer_still_learns_that_its_commit_went_through(stage):
    first = stage.producer()
    first.send(b"first")
    stage.ask(request := first.ending())
    second = stage.producer()
    second.send(b"second")
    second.end()
    ended = stage.ask(request)
    assert (ended.outcome, ended.next) == ("committed", None)
    stage.producer()
    with pytest.raises(Fenced) as raised:
        stage.ask(request)
    assert raised.value.maybe_written


def test_a_repeated_init_changes_nothing_and_a_late_one_fences_no_successor(stage):
    stage.producer()
    dead, live = stage.producer(), stage.producer()
    live.send(b"live")
    assert stage.ask(live.init) == live.ticket
    assert stage.ask(dead.init) == IdInUse(live.init.owner)
    assert live.end() == "committed"


def test_when_epochs_run_out_the_producer_gets_a_new_id(stage, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_TRANSACTION_EPOCH", 1)
    producer, tickets = stage.producer(), []
    for value in (b"0", b"1", b"2"):
        tickets.append(producer.ticket)
        producer.send(value)
        producer.end()
    assert [each.epoch for each in tickets] == [0, 1, 0]
    assert tickets[0].producer_id == tickets[1].producer_id != tickets[2].producer_id
    assert isinstance(producer.write(b"late", sequence=1, ticket=tickets[1]), Fenced)
    assert stage.results() == [b"0", b"1", b"2"]


def test_a_timeout_aborts_even_across_a_takeover_and_the_producer_goes_on(stage):
    producer = stage.producer(timeout=2)
    stage.wait(3)
    producer.send(b"abandoned")
    stage.wait(1.5)
    stage.take_over()
    assert stage.states() == ["open"]
    stage.wait(1)
    assert stage.states() == []
    ended = stage.ask(producer.ending())
    assert (producer.hear(ended), "transaction_timeout" in ended.cause) == ("aborted", True)
    producer.send(b"next")
    assert (producer.end(), stage.results()) == ("committed", [b"next"])


def test_hidden_transactions_take_no_room_in_a_list(stage, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LISTED", 1)
    for name in ("hidden", "own"):
        stage.producer(name).send(b"value")
        stage.wait(1)
    stage.sees = lambda resource, name: (resource, name) == ("transactional-id", "own")
    assert [each.transactional_id for each in stage.ask(ListTransactions())] == ["own"]


def test_an_operator_aborts_only_the_transaction_that_was_listed(stage):
    producer = stage.producer()
    producer.send(b"first", 1)
    stage.wait(1)
    (listed,) = stage.ask(ListTransactions())
    assert (listed.partitions, round(listed.age_seconds)) == ((("results", 1),), 1)
    producer.end()
    producer.send(b"second", 1)
    assert stage.ask(AbortTransaction("teller", listed.number)).outcome == "committed"
    assert stage.ask(AbortTransaction("teller", producer.ticket.number)).outcome == "aborted"
    assert (producer.end(), stage.results(1)) == ("aborted", [b"first"])


def test_an_idle_id_expires_and_its_old_outcomes_become_unknown(stage):
    producer = stage.producer()
    producer.send(b"long ago")
    stage.ask(request := producer.ending())
    stage.wait(0.5)
    stage.skipped_ms = limits.IDLE_ID_RETENTION_MS
    stage.take_over()
    assert stage.ask(request).outcome == "unknown"
    assert not isinstance(stage.ask(replace(producer.init, owner="other")), IdInUse)


def test_a_deposed_coordinator_does_not_judge_its_successors_tickets(stage):
    stage.producer()
    stage.take_over(old_one_lives=True)
    producer = stage.producer()
    with pytest.raises(NotCoordinator):
        stage.ask(producer.ending(), stage.deposed[0])


def test_limits_are_refused_and_leave_the_transaction_as_it_was(stage, monkeypatch):
    first, second = stage.producer("first"), stage.producer("second")
    for limit in ("TRANSACTIONAL_IDS", "OPEN_TRANSACTIONS", "TRANSACTION_PARTITIONS"):
        monkeypatch.setattr(limits, f"MAX_{limit}", 1)
    first.send(b"kept")
    for request, error in (
        (InitProducer("third", "p", 1000), InvalidConfig),
        (InitProducer("first", "p", 0), InvalidConfig),
        (InitProducer("\x1b", "p", 1000), InvalidConfig),
        (first.adding(1), MessageTooLarge),
        (second.adding(0), Busy),
    ):
        with pytest.raises(error):
            stage.ask(request)
    assert (first.end(), stage.results()) == ("committed", [b"kept"])


def test_a_record_of_a_later_release_is_refused_by_name():
    with pytest.raises(UnsupportedVersion, match="versions 1 to 2"):
        records.decode(b'["id","teller"]', b"[3,{}]")
