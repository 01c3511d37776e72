"""The producer's core against scripted shards: batching, retries, numbering and the buffer."""

import math
from random import Random

import pytest

import mq
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.append import PendingRecord
from mq.client.producer.sender import REQUEST_BYTES, WINDOW_BYTES, Sender
from mq.protocol import produce
from mq.protocol.errors import Busy, NotLeader
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import RecordCursor, read_header
from mq.transport.address import Address
from tests.client.scripted_cluster import ADDRESSES, ScriptedCluster
from tests.protocol import shard_side

GAP = mq.OutOfSequence("gap")


class Producing(ScriptedCluster):
    def __init__(self, settings=None, **options):
        super().__init__(**options)
        self.accumulator = Sender(self.session, settings or ProducerSettings(), None).accumulator

    def try_send(self, value, partition=0):
        return self.start(self.accumulator.send("t", PendingRecord(value, None, b"", partition, 0)))

    def send(self, value, partition=0):
        return self.try_send(value, partition).result()

    def pipeline(self, *values):
        """Each value in a request of its own, all unanswered."""
        return [(self.send(value), self.expect()) for value in values]


def test_a_record_leaves_at_once_and_the_next_ones_gather_until_the_reply():
    script = Producing(ProducerSettings(linger=10))
    script.send(b"a")
    (first,) = script.take()
    later = [script.send(b"b"), script.send(b"c")]
    assert script.take() == []
    first.results(0)
    (second,) = script.take()
    assert (second.values, second.numbers) == ([b"b", b"c"], [(0, 1)])
    second.results(1)
    assert [delivery.result().offset for delivery in later] == [1, 2]


def test_without_a_reply_records_gather_for_linger():
    script = Producing(ProducerSettings(linger=0.05))
    script.pipeline(b"a", b"b")
    assert script.now == pytest.approx(0.05)


@pytest.mark.parametrize(("round_trip", "gathered"), [(0.004, 0.005), (0.03, 0.015), (0.2, 0.04)])
def test_behind_a_request_records_gather_for_half_a_long_round_trip(round_trip, gathered):
    script = Producing()
    for offset in range(30):
        ((_, request),) = script.pipeline(b"a")
        script.run(round_trip)
        request.results(offset)
    script.pipeline(b"b")
    began = script.now
    script.pipeline(b"c")
    assert script.now - began == pytest.approx(gathered, rel=0.01)


def test_large_and_small_batches_of_one_request_keep_their_places():
    script = Producing(ProducerSettings(linger=10), leaders=[1] * 6)
    ((_, first),) = script.pipeline(b"first")
    sizes = 100_000, 10, 20_000, 20_000, 50_000, 50_000
    values = [bytes([number]) * size for number, size in enumerate(sizes)]
    for number, value in enumerate(values):
        script.send(value, number)
    first.results(0)
    request = script.expect()
    assert request.values == values
    assert [p.number for p, _ in shard_side.decode_produce(request.body).batches] == list(range(6))


def test_a_garbled_reply_is_read_as_the_codec_reads_it():
    random = Random(0)
    for _ in range(300):
        script = Producing()
        ((delivery, request),) = script.pipeline(b"a")
        results = random.choices([7, mq.DiskFull("full")], k=random.choice([1, 1, 1, 2]))
        body = bytearray(shard_side.encode_produce_reply(results))
        if random.random() < 0.5:
            body[random.randrange(len(body))] = random.randrange(256)
        else:
            del body[random.randrange(len(body) + 1) :]
        request.reply(bytes(body))
        try:
            (expected,) = produce.decode_reply(body)
        except (mq.InvalidRequest, ValueError):
            expected = mq.InvalidRequest("unreadable", maybe_written=True)
        if isinstance(expected, int):
            assert delivery.result().offset == expected
        elif not expected.retriable:
            error = delivery.exception()
            assert (type(error), error.maybe_written) == (type(expected), expected.maybe_written)


def test_requests_and_the_bytes_in_flight_are_bounded():
    script = Producing(leaders=[1] * 100)
    for number in range(200):
        script.send(bytes(100_000), number % 100)
    script.run(0.1)
    sizes = [request.header.body_bytes for request in script.take()]
    assert max(sizes) <= REQUEST_BYTES + 100
    assert WINDOW_BYTES <= sum(sizes) < WINDOW_BYTES + REQUEST_BYTES + 1000


def test_batches_in_flight_are_counted_from_the_oldest_unresolved():
    script = Producing()
    ((_, oldest),) = script.pipeline(b"oldest")
    for offset in range(1, MAX_BATCHES_IN_FLIGHT):
        script.send(b"x")
        script.expect().results(offset)
    script.send(b"held")
    script.run(0.1)
    assert script.take() == []
    oldest.results(0)
    assert script.expect().values == [b"held"]


def test_a_batch_refused_behind_a_busy_one_is_retried_in_order_with_its_number():
    script = Producing()
    (_, first), (_, second) = script.pipeline(b"a", b"b")
    second.results(GAP)
    first.refuse(Busy("full"))
    retry = script.expect()
    assert (retry.values, retry.numbers) == ([b"a"], [(0, 0)])
    retry.results(0)
    assert script.expect().numbers == [(0, 1)]


def test_after_a_batch_fails_for_good_refused_ones_start_a_new_epoch():
    script = Producing()
    (a, first), (b, second) = script.pipeline(b"a", b"b")
    first.results(mq.DiskFull("full"))
    second.results(GAP)
    retry = script.expect()
    assert (retry.values, retry.numbers) == ([b"b"], [(1, 0)])
    retry.results(0)
    assert (type(a.exception()), a.exception().maybe_written) == (mq.DiskFull, False)
    assert b.result().offset == 0


def test_a_batch_whose_outcome_is_unknown_is_never_renumbered():
    script = Producing()
    (_, first), (b, second), (c, third) = script.pipeline(b"a", b"b", b"c")
    first.results(mq.DiskFull("full"))
    second.results(mq.Unavailable("no word from the replicas", maybe_written=True))
    third.results(GAP)
    retry = script.expect()
    assert (retry.values, retry.numbers) == ([b"b"], [(0, 1)])
    retry.results(GAP)
    assert b.exception().maybe_written
    renumbered = script.expect()
    assert (renumbered.values, renumbered.numbers) == ([b"c"], [(1, 0)])
    assert not c.done()


def test_a_producer_that_the_shard_has_forgotten_starts_again_by_itself():
    script = Producing()
    script.pipeline(b"a")[0][1].results(0)
    ((b, request),) = script.pipeline(b"b")
    request.results(GAP)
    retry = script.expect()
    assert retry.numbers == [(1, 0)]
    retry.results(1)
    assert b.result().offset == 1


def test_when_epochs_run_out_the_producer_takes_a_new_id(monkeypatch):
    monkeypatch.setattr("mq.client.producer.partition_queue._LAST_EPOCH", 1)
    script, seen = Producing(), []
    for _ in range(3):
        ((_, request),) = script.pipeline(b"a")
        seen.append(read_header(request.batches[0]))
        request.results(mq.DiskFull("full"))
    assert [header.producer_epoch for header in seen] == [0, 1, 0]
    assert seen[0].producer_id == seen[1].producer_id != seen[2].producer_id


def test_when_sequences_run_out_a_new_epoch_waits_for_the_old_one(monkeypatch):
    monkeypatch.setattr("mq.client.producer.partition_queue._LAST_SEQUENCE", 1)
    script = Producing()
    ((_, first),) = script.pipeline(b"a")
    script.send(b"b")
    script.run(0.1)
    assert script.take() == []
    first.results(0)
    assert script.expect().numbers == [(1, 0)]


def test_a_timeout_gives_the_most_telling_error():
    script = Producing(timeout=2)
    delivery = script.send(b"a")
    script.expect().results(mq.NotEnoughReplicas("one of two"))
    while script.now < 1.8:
        script.expect().refuse(Busy("full"))
    script.run(0.3)
    assert isinstance(delivery.exception(), mq.NotEnoughReplicas)


def test_a_timeout_says_whether_the_record_may_have_been_written():
    script = Producing(leaders=(1, None), timeout=2)
    unanswered, unsent = script.send(b"a", 0), script.send(b"b", 1)
    script.run(2)
    assert unanswered.exception().maybe_written
    assert not unsent.exception().maybe_written
    assert "has no leader" in str(unsent.exception())


def test_a_silent_leader_is_left_as_soon_as_another_node_names_its_successor():
    script = Producing()
    ((delivery, _),) = script.pipeline(b"a")
    script.silent.add(1)
    script.run(1)
    script.set_topic((2,), epoch=1)
    retry = script.expect(within=0.2)
    assert (retry.node, retry.numbers) == (2, [(0, 0)])
    retry.results(5)
    assert delivery.result().offset == 5


def test_old_metadata_from_a_node_that_is_cut_off_is_ignored():
    script = Producing()
    ((_, request),) = script.pipeline(b"a")
    script.stale[1] = script.metadata
    script.set_topic((2,), epoch=1)
    script.expect(within=0.5).results(0)
    script.run(10)
    assert script.pipeline(b"b")[0][1].node == 2 != request.node


@pytest.mark.parametrize("event", ["restart", "disconnect", "silence"])
def test_a_request_that_the_node_cannot_answer_any_more_is_sent_again(event):
    script = Producing()
    ((_, request),) = script.pipeline(b"a")
    if event == "restart":
        first, *others = script.metadata.nodes
        script.change(nodes=(mq.NodeInfo(1, 2, first.address, True, 1, None), *others))
    elif event == "disconnect":
        script.session.disconnected(request.address, script.now)
        script.session.connected(request.address, script.now)
    assert script.expect(within=8 if event == "silence" else 0.3).frames == request.frames


def test_the_address_that_reached_a_node_is_kept():
    gateway = Address("gateway", 9000)
    script = Producing(listeners=ADDRESSES | {1: gateway})
    assert script.pipeline(b"a")[0][1].address == gateway


@pytest.mark.parametrize("seconds_to_reply", [0, 1])
def test_a_send_reaches_a_topic_that_was_deleted_and_made_again(seconds_to_reply):
    script = Producing()
    script.pipeline(b"a")[0][1].results(0)
    script.run(0.1)
    script.set_topic((1,), topic_id=8)
    ((delivery, request),) = script.pipeline(b"b")
    script.run(seconds_to_reply)
    request.results(NotLeader("unknown partition"))
    retry = script.expect()
    assert retry.numbers == [(1, 0)]
    retry.results(0)
    assert delivery.result().offset == 0


def test_a_deletion_fails_what_was_queued_and_refuses_what_follows():
    script = Producing()
    ((_, request),) = script.pipeline(b"a")
    script.send(b"b")
    script.set_topic(())
    request.results(NotLeader("unknown partition"))
    script.run(1)
    refused = script.try_send(b"c")
    script.run(1)
    with pytest.raises(mq.UnknownTopic):
        refused.result()
    with pytest.raises(mq.DeliveryError) as raised:
        script.accumulator.failures.raise_any()
    assert [type(failure) for failure in raised.value.failures] == [mq.UnknownTopic] * 2


def test_a_full_buffer_blocks_and_then_raises():
    script = Producing(ProducerSettings(buffer_bytes=1 << 20), timeout=2)
    while (blocked := script.try_send(bytes(10_000))).done:
        script.now += 0.001
    script.run(1.5)
    assert not blocked.done
    script.run(0.6)
    with pytest.raises(mq.Unavailable) as raised:
        blocked.result()
    assert not raised.value.maybe_written


def test_a_stuck_partition_leaves_room_for_the_others_and_gets_no_keyless_records():
    script = Producing(ProducerSettings(buffer_bytes=8 << 20), leaders=(None, 1))
    while script.try_send(bytes(10_000), 0).done:
        pass
    for offset, partition in enumerate([1, None, None, None]):
        delivery = script.send(b"a", partition)
        script.expect().results(offset)
        assert delivery.result().partition == 1


def test_a_thousand_partitions_fit_a_small_buffer():
    script = Producing(ProducerSettings(buffer_bytes=2 << 20), leaders=[None] * 1000)
    assert all(script.try_send(bytes(100), number).done for number in range(1000))


def test_with_acks_0_a_delivery_needs_no_reply_but_closing_does(caplog):
    script = Producing(ProducerSettings(acks=0))
    ((delivery, request),) = script.pipeline(b"a")
    assert delivery.result().offset is None
    closing = script.start(script.accumulator.close())
    assert not closing.done
    request.results(mq.DiskFull("the disk is full"))
    assert closing.done
    assert "the disk is full" in caplog.text
    script.accumulator.failures.raise_any()


def test_an_idle_producer_asks_for_metadata_only_now_and_then():
    script = Producing()
    script.pipeline(b"a")[0][1].results(0)
    script.run(30)
    assert 10 <= script.metadata_requests <= 40


class ModelShard:
    """Takes batches in sequence, and remembers the latest ones."""

    def __init__(self):
        self.log, self.epoch, self.next, self.recent = [], -1, 0, {}

    def append(self, batch):
        header = read_header(batch)
        number = header.producer_epoch, header.base_sequence
        if header.producer_epoch < self.epoch:
            return mq.Fenced("old epoch")
        if number in list(self.recent)[-MAX_BATCHES_IN_FLIGHT:]:
            return self.recent[number]
        if header.base_sequence != (self.next if header.producer_epoch == self.epoch else 0):
            return GAP
        self.epoch, self.next = header.producer_epoch, header.base_sequence + header.count
        self.recent[number] = len(self.log)
        self.log += [int(record.value) for record in RecordCursor(batch, "", 0, 0)]
        return self.recent[number]


@pytest.mark.parametrize("seed", range(25))
def test_whatever_befalls_its_requests_the_log_agrees_with_the_deliveries(seed):
    random, shard = Random(seed), ModelShard()
    script = Producing(timeout=random.choice([0.3, 10]))
    deliveries, waiting = [], []
    for _ in range(400):
        if random.random() < 0.5:
            deliveries.append(script.send(b"%d" % len(deliveries)))
        script.run(random.choice([0, 0.003, 0.02, 0.1]))
        waiting += script.take()
        if not waiting or random.random() < 0.3:
            continue
        request, fate = waiting.pop(random.randrange(min(len(waiting), 3))), random.random()
        if fate < 0.1:
            request.refuse(random.choice([Busy("full"), mq.DiskFull("full")]))
            continue
        results = [shard.append(batch) for batch in request.batches]
        if fate < 0.2:
            request.refuse(mq.Unavailable("lost", maybe_written=True))
        else:
            request.results(*results)
    flush = script.start(script.accumulator.flush(math.inf))
    while not flush.done:
        for request in waiting + script.take():
            request.results(*[shard.append(batch) for batch in request.batches])
        waiting = []
        script.run(0.1)

    assert shard.log == sorted(set(shard.log))
    assert len(shard.log) > len(deliveries) / 10
    for value, delivery in enumerate(deliveries):
        if (error := delivery.exception()) is None:
            assert shard.log[delivery.result().offset] == value
        elif not error.maybe_written:
            assert value not in shard.log
