"""Producers of Kafka's, which keep one epoch for many transactions and bring offsets early."""

import pytest
from msgspec.structs import replace

from mq.coordinator.transactions import lifecycle
from mq.protocol import transactions as limits
from mq.protocol.classic_groups import ClassicMemberIdentity, FetchOffsets
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    EndClassic,
    InitClassic,
    StageOffsets,
)
from mq.protocol.errors import (
    Busy,
    Error,
    Fenced,
    InstanceFenced,
    MessageTooLarge,
    NotCoordinator,
    NotEnrolled,
    PartitionsLost,
    StaleConnection,
    StaleGeneration,
    TransactionAborted,
    Unconfirmed,
)
from mq.protocol.groups import CommittedOffset
from mq.protocol.principals import id_space_of
from mq.protocol.transactions import AbortTransaction, ListTransactions
from mq.protocol.wire import Kind
from tests.coordinator.groups.classic_clients import settled
from tests.coordinator.groups.stage import Member
from tests.coordinator.transactions.stage import Producer, Stage
from tests.coordinator.transactions.test_compaction import Compacting
from tests.coordinator.transactions.test_hanging import leave_unmarked

BILLING = ClassicMemberIdentity("billing")


class Classic:
    def __init__(self, stage, name="teller", timeout=60):
        self.stage, self.name, self._timeout_ms = stage, name, timeout * 1000
        self.init(None)

    def init(self, identity):
        self.ticket = self.stage.ask(InitClassic(self.name, self._timeout_ms, identity)).next
        self.identity, self._sequences = lifecycle.identity_of(self.ticket), [0, 0]

    def add_partition(self, number=0, kind=AddPartitionsClassic):
        partition = self.stage.partition(number, "results")
        return self.stage.ask(kind(self.name, self.identity, (partition,)))

    def write(self, value, number=0):
        writer = Producer(self.stage, None, self.ticket)
        result = writer.write(value, number, self._sequences[number])
        if isinstance(result, Unconfirmed):
            result = writer.write(value, number, self._sequences[number])
        if isinstance(result, Error):
            raise result
        self._sequences[number] += 1

    def send(self, value, number=0):
        self.add_partition(number)
        self.write(value, number)

    def staging(self, offsets, sender=BILLING, **bookmark):
        pairs = [
            (self.stage.partition(n), CommittedOffset(at, **bookmark)) for n, at in offsets.items()
        ]
        return StageOffsets(self.name, self.identity, sender, tuple(pairs))

    def bring(self, offsets, sender=BILLING):
        self.stage.ask(AddGroupToTransaction(self.name, self.identity, sender.group))
        self.stage.ask(self.staging(offsets, sender))

    def ending(self, commit=True):
        return EndClassic(self.name, self.identity, commit)

    def end(self, commit=True):
        return self.stage.ask(self.ending(commit)).outcome


@pytest.fixture
def stage():
    return Stage()


def fetched(stage, group="billing"):
    """The committed offsets, and the partitions with pending ones."""
    found = stage.ask(FetchOffsets(group, None))
    offsets = {partition.number: at.offset for partition, at in found.offsets}
    return offsets, [partition.number for partition in found.unstable]


def test_one_epoch_and_one_sequence_serve_many_transactions(stage):
    producer = Classic(stage)
    for value, commit in ((b"a", True), (b"b", False), (b"c", True)):
        producer.send(value)
        assert stage.states() == ["open"]
        assert producer.end(commit) == ("committed" if commit else "aborted")
    assert (stage.results(), stage.states()) == ([b"a", b"c"], [])


@pytest.mark.parametrize("commit", [True, False])
def test_a_repeated_end_gets_the_true_outcome_from_any_coordinator(stage, commit):
    producer, outcome = Classic(stage), "committed" if commit else "aborted"
    assert producer.end(commit) == outcome
    producer.send(b"a")
    producer.end(commit)
    for _ in range(2):
        assert (producer.end(True), producer.end(False)) == (outcome, outcome)
        stage.take_over()


def test_a_deposed_coordinator_does_not_pass_an_old_outcome_for_the_present_one(stage):
    producer = Classic(stage)
    producer.send(b"a")
    producer.end()
    stage.wait(0.5)
    deposed = stage.term
    stage.take_over(old_one_lives=True)
    producer.send(b"b")
    with pytest.raises(NotCoordinator):
        stage.ask(producer.ending(), deposed)


def test_all_that_a_coordinator_has_told_leaders_may_arrive_again_at_any_time(stage, monkeypatch):
    told, call = [], stage.call

    def record(node_id, kind, body, decode, client=None):
        if decode is bytes and kind is not Kind.FETCH:
            told.append((node_id, kind, body, decode))
        return call(node_id, kind, body, decode, client)

    def repeat():
        for arguments in list(told):
            call(*arguments)

    monkeypatch.setattr(stage, "call", record)
    producer = Classic(stage)
    for value, commit in ((b"a", True), (b"b", False), (b"c", True), (b"d", False)):
        producer.add_partition()
        repeat()
        producer.write(value)
        repeat()
        assert value not in stage.results()
        producer.end(commit)
        repeat()
        with pytest.raises(NotEnrolled):
            producer.write(b"late")
    assert stage.results() == [b"a", b"c"]


def test_a_leader_hears_again_only_of_an_open_transaction(stage):
    producer = Classic(stage)
    stage.unreachable = {"results"}
    assert producer.add_partition().missed
    stage.unreachable = set()
    stage.take_over()
    with pytest.raises(NotEnrolled):
        producer.write(b"a")
    with pytest.raises(NotEnrolled):
        producer.add_partition(1, AddPartitionsAgain)
    producer.add_partition(0, AddPartitionsAgain)
    producer.write(b"a")
    producer.end()
    with pytest.raises(NotEnrolled):
        producer.add_partition(0, AddPartitionsAgain)
    assert (stage.results(), stage.states()) == ([b"a"], [])


def test_the_next_transaction_waits_for_the_last_ones_markers(stage):
    producer = Classic(stage)
    producer.send(b"a")
    stage.unreachable = {"results"}
    assert not stage.ask(producer.ending()).finished
    for begin in (lambda: producer.add_partition(1), lambda: producer.bring({0: 1})):
        with pytest.raises(Busy):
            begin()
    assert not stage.ask(InitClassic("teller", 60_000)).finished
    stage.unreachable = set()
    Classic(stage)
    assert stage.results() == [b"a"]


def test_a_producer_that_is_idle_across_a_takeover_keeps_its_epoch(stage):
    producer = Classic(stage, timeout=1)
    for value in (b"a", b"b", b"c"):
        producer.send(value)
        producer.end()
    stage.take_over()
    stage.wait(2)
    producer.send(b"d")
    assert producer.end() == "committed"


@pytest.mark.parametrize("successor", [Classic, Stage.producer])
def test_a_successor_of_either_kind_aborts_and_fences(stage, successor):
    old = Classic(stage)
    old.send(b"old")
    old.bring({0: 5})
    new = successor(stage)
    for act in (
        lambda: old.write(b"late"),
        old.add_partition,
        old.end,
        lambda: old.end(False),
        lambda: old.bring({0: 6}),
        lambda: old.init(old.identity),
    ):
        with pytest.raises(Fenced):
            act()
    new.send(b"new")
    assert (new.end(), stage.results(), fetched(stage)) == ("committed", [b"new"], ({}, []))


def test_a_native_producer_is_fenced_by_a_classic_one_and_cannot_be_spoken_for(stage):
    native = stage.producer()
    native.send(b"native")
    with pytest.raises(Fenced):
        stage.ask(EndClassic("teller", lifecycle.identity_of(native.ticket), True))
    classic = Classic(stage)
    with pytest.raises(Fenced):
        native.end()
    classic.send(b"classic")
    assert (classic.end(), stage.results()) == ("committed", [b"classic"])


def test_a_producer_may_ask_twice_for_its_next_epoch(stage):
    producer = Classic(stage)
    first = producer.identity
    producer.send(b"aborted")
    producer.init(first)
    second = producer.identity
    stage.take_over()
    producer.init(first)
    assert (producer.identity, second.epoch) == (second, first.epoch + 1)
    producer.send(b"committed")
    assert (producer.end(), stage.results()) == ("committed", [b"committed"])


@pytest.mark.parametrize("cause", ["timeout", "operator"])
def test_an_abort_from_outside_ends_the_epoch_and_the_producer_may_ask_for_the_next(stage, cause):
    producer = Classic(stage, timeout=1)
    producer.send(b"half")
    producer.bring({0: 5})
    if cause == "timeout":
        stage.take_over()
        stage.wait(1.5)
    else:
        stage.ask(AbortTransaction("teller", stage.ask(ListTransactions())[0].number))
    for act in (lambda: producer.send(b"rest", 1), lambda: producer.write(b"rest"), producer.end):
        with pytest.raises(Fenced):
            act()
    assert producer.end(False) == "aborted"
    producer.init(producer.identity)
    producer.send(b"whole")
    assert (producer.end(), stage.results(), fetched(stage)) == ("committed", [b"whole"], ({}, []))


def test_a_producer_that_runs_out_of_epochs_gets_a_new_id_in_its_space(stage, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_TRANSACTION_EPOCH", 1)
    stage.ask(InitClassic("teller", 60_000, id_space=7))
    producer = Classic(stage)
    last = producer.identity
    producer.send(b"aborted")
    for _ in range(2):
        producer.init(last)
        assert producer.identity.producer_id != last.producer_id
    assert (producer.identity.epoch, id_space_of(producer.identity.producer_id)) == (0, 7)
    producer.send(b"committed")
    assert (producer.end(), stage.results()) == ("committed", [b"committed"])


def test_an_epoch_ends_with_its_last_round(stage, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_TRANSACTION_ROUND", 1)
    producer = Classic(stage)
    for value in (b"a", b"b"):
        producer.send(value)
        assert (producer.end(), producer.end()) == ("committed", "committed")
    with pytest.raises(Fenced):
        producer.add_partition()
    assert stage.results() == [b"a", b"b"]


def test_a_producer_whose_id_has_expired_may_take_it_again(stage):
    producer = Classic(stage)
    stage.skipped_ms = limits.IDLE_ID_RETENTION_MS
    stage.take_over()
    stage.wait(0.5)
    with pytest.raises(TransactionAborted):
        producer.add_partition()
    producer.init(producer.identity)
    producer.send(b"a")


@pytest.mark.parametrize("commit", [True, False])
def test_offsets_of_several_groups_are_pending_until_the_end_under_any_coordinator(stage, commit):
    producer = Classic(stage)
    producer.bring({0: 1, 1: 2})
    producer.bring({0: 7}, ClassicMemberIdentity("audit"))
    producer.bring({0: 3})
    for _ in range(2):
        assert (fetched(stage), fetched(stage, "audit")) == (({}, [0, 1]), ({}, [0]))
        stage.take_over()
    assert stage.states() == ["open"]
    producer.end(commit)
    stage.wait(0.5)
    expected = [({0: 3, 1: 2}, []), ({0: 7}, [])] if commit else [({}, [])] * 2
    assert [fetched(stage), fetched(stage, "audit")] == expected


def test_offsets_need_their_group_in_an_open_transaction(stage):
    producer = Classic(stage)
    producer.bring({0: 1})
    producer.end()
    with pytest.raises(NotEnrolled):
        stage.ask(producer.staging({0: 2}))
    assert stage.states() == []


def test_offsets_past_the_limit_are_refused_and_the_others_stay(stage, monkeypatch):
    monkeypatch.setattr("mq.coordinator.transactions.producers.MAX_OFFSETS_BYTES", 200)
    producer = Classic(stage)
    producer.bring({0: 1})
    with pytest.raises(MessageTooLarge):
        stage.ask(producer.staging({1: 2}, metadata="x" * 200))
    assert (producer.end(), fetched(stage)[0]) == ("committed", {0: 1})


def test_only_a_present_member_brings_offsets(stage):
    (member,), producer = settled(stage, instance="a"), Classic(stage)
    sender = member.sender
    settled(stage)
    with pytest.raises(StaleGeneration):
        producer.bring({0: 1}, sender)
    with pytest.raises(PartitionsLost):
        producer.bring({0: 1}, ClassicMemberIdentity("billing", member.generation, "stranger"))
    (successor,) = settled(stage, instance="a")
    with pytest.raises(InstanceFenced):
        producer.bring({0: 1}, member.sender)
    producer.bring({1: 2}, successor.sender)
    assert (producer.end(), fetched(stage)[0]) == ("committed", {1: 2})


def test_nobody_else_moves_or_takes_over_pending_offsets(stage):
    producer, other = Classic(stage), Classic(stage, "other")
    producer.bring({0: 5})
    with pytest.raises(Busy):
        other.bring({0: 6})
    joining = stage.submit(Member(stage, ("orders",)).joining)
    assert joining.result is None
    producer.end()
    stage.wait(0.5)
    assert joining.result.ownerships[0].committed.offset == 5
    with pytest.raises(PartitionsLost):
        other.bring({0: 6})


@pytest.mark.parametrize("writes", range(5))
def test_results_and_offsets_stay_together_wherever_the_coordinator_dies(stage, writes):
    producer = Classic(stage)
    producer.send(b"result")
    producer.bring({0: 5})
    stage.writes_allowed = writes
    stage.submit(producer.ending())
    stage.wait(0.25)
    stage.take_over()
    Classic(stage)
    expected = ([b"result"], {0: 5}) if writes else ([], {})
    assert (stage.results(), fetched(stage)[0]) == expected


@pytest.mark.parametrize(
    ("outcomes", "kept"), [([True], [b"hanging"]), ([False], []), ([False, True], [])]
)
def test_a_lost_marker_is_written_again_and_ends_the_epoch(stage, outcomes, kept):
    producer = Classic(stage)
    stage.wait(1)
    leave_unmarked(stage, producer.ticket, b"hanging")
    for commit in outcomes:
        producer.send(b"elsewhere")
        producer.end(commit)
    stage.publish()
    stage.wait(1)
    with pytest.raises(Fenced):
        producer.add_partition(1)
    producer.init(producer.identity)
    producer.send(b"next", 1)
    assert (producer.end(), stage.results(1)) == ("committed", [*kept, b"next"])


@pytest.mark.parametrize("writes", [None, *range(6)])
def test_all_the_lost_markers_of_a_commit_are_commits_under_any_coordinator(stage, writes):
    producer = Classic(stage)
    stage.wait(1)
    for number in (0, 1):
        leave_unmarked(stage, producer.ticket, b"hanging", number)
    producer.bring({0: 1})
    producer.end()
    stage.wait(0.5)
    stage.writes_allowed = writes
    stage.publish()
    stage.wait(1)
    stage.take_over()
    stage.wait(1)
    assert stage.results(0) == stage.results(1) == [b"hanging"]


def test_a_successor_finds_rounds_and_pending_offsets_in_compacted_topics():
    stage = Compacting()
    producer, idle = Classic(stage), Classic(stage, "idle")
    idle.bring({1: 9})
    for count in range(1, 21):
        producer.send(b"%d" % count)
        producer.bring({0: count})
        producer.end()
        if count % 10 == 0:
            stage.wait(4)
            assert stage.is_compacted()
            stage.take_over()
    assert (idle.end(), fetched(stage)[0]) == ("committed", {0: 20, 1: 9})
    assert stage.results() == [b"%d" % count for count in range(1, 21)]


def over(stage, connected_at, request):
    return stage.ask(replace(request, connected_at=connected_at))


def test_a_new_coordinator_refuses_a_connection_from_before_it_took_over(stage):
    producer, before = Classic(stage), stage.now - 1
    producer.send(b"a")
    stage.take_over()
    with pytest.raises(StaleConnection):
        over(stage, before, producer.ending())
    assert stage.states() == ["open"]
    assert over(stage, stage.now, producer.ending()).outcome == "committed"


def test_offsets_have_a_connection_of_their_own_which_is_fenced_if_they_are_given_up(stage):
    producer = Classic(stage)
    for_groups, newer = stage.now, stage.now + 0.001
    adding = AddGroupToTransaction(producer.name, producer.identity, "billing")
    stage.wait(1)
    over(stage, newer, adding)
    over(stage, for_groups, producer.staging({0: 1}))
    over(stage, newer, producer.ending())
    over(stage, newer, adding)
    over(stage, newer, producer.ending(commit=False))
    over(stage, newer, adding)
    with pytest.raises(StaleConnection):
        over(stage, for_groups, producer.staging({0: 2}))


def test_a_former_owner_on_a_newer_connection_fences_nobody(stage):
    former, producer, connected_at = Classic(stage), Classic(stage), stage.now
    with pytest.raises(Fenced):
        over(stage, connected_at + 1, former.ending())
    assert over(stage, connected_at, producer.ending()).outcome == "committed"
