"""The consumer's core against scripted shards: prefetching, lost records and outages."""

import math
import random
import re
from contextlib import suppress

import pytest

import mq
from mq.client.consumer.buffer import take
from mq.client.consumer.core import StandaloneConsumerCore
from mq.client.consumer.fetcher import Fetcher, FetchSettings
from mq.client.consumer.partition import AtTime
from mq.client.consumer.poller import PollRequest
from mq.client.consumer.prefetcher import FETCH_BYTES, PREFETCH_BYTES
from mq.protocol import fetch
from mq.protocol.errors import Busy, DiskFull, Failure, NotLeader
from mq.records import stamp
from tests.client.scripted_cluster import ScriptedCluster, offsets
from tests.protocol import shard_side
from tests.records.batches import build_batch
from tests.records.oracle import exact


class Consuming(ScriptedCluster):
    def __init__(self, settings=None, start="earliest", pattern=None, **options):
        super().__init__(**options)
        fetcher = Fetcher(self.session, settings or FetchSettings())
        self.core = StandaloneConsumerCore(
            self.session, fetcher, [] if pattern else ["t"], None, start, pattern
        )

    def poll(self, timeout=0.0, most=1000):
        task = self.start(self.core.poll(PollRequest(timeout, most)))
        self.run(timeout, until=lambda: task.done)
        return [record.offset for record in take(task.result().cursors, most)]

    def first_fetch(self):
        assert self.poll() == []
        return self.expect()

    def position(self):
        return self.start(self.core.position(("t", 0))).result()


def serve(request, *sizes, position=None, **contents):
    """Reply for the first partition asked for."""
    request.sections(section(position or request.positions[0], *sizes, **contents))


def section(position, *sizes, epoch=0, value=b"v", timestamp=0, damaged=None):
    """With batches of these numbers of records."""
    offset, data = position.offset, b""
    for number, size in enumerate(sizes):
        batch = build_batch([value] * size, timestamp=timestamp)
        stamp(batch, offset, epoch)
        batch[-1] ^= number == damaged
        offset, data = offset + size, data + batch
    return shard_side.encode_records_opening(position, len(data), offset, (offset, 0, 0)) + data


def notify(request, notice):
    request.sections(fetch.encode_notice(request.positions[0], notice))


def test_the_next_fetch_follows_at_once_and_lists_nothing():
    script = Consuming(leaders=(1,) * 50)
    first = script.first_fetch()
    serve(first, 2)
    assert len(first.fetch.positions) == 50
    assert script.expect(within=0).fetch == first.fetch._replace(positions=[], sequence=1)
    assert (script.position(), script.poll(), script.position()) == (0, [0, 1], 2)


def test_a_forgotten_session_is_begun_again_with_the_last_epoch_and_the_longest_unserved_first():
    script = Consuming(leaders=(1, 1))
    first = script.first_fetch()
    serve(first, 2, epoch=4)
    script.expect().refuse(Busy("no such session"))
    again = script.expect().fetch
    assert (again.sequence, again.session) == (0, first.fetch.session + 1)
    assert [(p.partition.number, *p[2:]) for p in again.positions] == [(1, 0, None), (0, 2, 4)]


def test_a_leader_without_room_to_open_its_log_is_asked_again():
    script = Consuming()
    script.first_fetch().refuse(DiskFull("no room"))
    serve(script.expect(), 2)
    assert script.poll() == [0, 1]


def test_records_after_a_lost_reply_are_not_taken():
    script = Consuming()
    request = script.first_fetch()
    serve(request, 2, position=request.positions[0]._replace(offset=5))
    assert script.poll() == []
    assert script.expect().fetch.positions[0].offset == 0


def test_one_poll_returns_what_all_partitions_have():
    script = Consuming(leaders=(1,) * 30)
    request = script.first_fetch()
    request.sections(b"".join(section(position, 2) for position in request.positions[::3]))
    assert script.poll() == [0, 1] * 10


@pytest.mark.parametrize("seed", range(4))
def test_a_mangled_reply_gives_an_error_or_sound_records(seed):
    rng = random.Random(seed)
    for _ in range(60):
        script = Consuming(leaders=(1, 1, 1))
        request = script.first_fetch()
        first, second, third = request.positions
        notice = fetch.encode_notice(second, fetch.Expired(3))
        body = bytearray(section(first, 2, 1) + notice + section(third, 3))
        for _ in range(rng.randint(0, 3)):
            body[rng.randrange(len(body))] = rng.choice((0, 1, 2, 0x7F, 0xFF, rng.randrange(256)))
        request.reply(exact(body[: rng.choice((len(body), rng.randrange(len(body))))]))
        task = script.start(script.core.poll(PollRequest(0, 100)))
        with suppress(mq.Error):
            assert {record.value for record in take(task.result().cursors, 100)} <= {b"v"}


def test_a_consumer_that_is_behind_has_several_fetches_in_flight_until_it_catches_up():
    script = Consuming()
    serve(script.first_fetch(), 1, value=bytes(FETCH_BYTES))
    requests = script.take()
    assert len(requests) == 3
    for request in requests:
        assert script.take() == []
        serve(request, 1)
    script.expect(within=0)
    assert script.poll() == [0, 1, 2, 3]


def test_a_consumer_that_stops_reading_stops_fetching():
    script = Consuming(timeout=1)
    requests, served = [script.first_fetch()], 0
    while requests:
        serve(requests.pop(0), 1, value=bytes(FETCH_BYTES))
        requests, served = requests + script.take(), served + 1
    assert served == PREFETCH_BYTES // FETCH_BYTES + 2
    script.run(60)
    assert script.take() == []
    assert len(script.poll()) == served
    assert script.poll() == []
    assert script.take()[0].positions[0].offset == served


def test_a_refused_partition_rejoins_the_session_without_disturbing_the_others():
    script = Consuming(leaders=(1, 1))
    notify(script.first_fetch(), fetch.Refused(Failure.of(NotLeader("not yet"))))
    assert script.expect(within=0).fetch.positions == []
    rejoining = script.expect().fetch
    assert (rejoining.sequence, [p.partition.number for p in rejoining.positions]) == (2, [0])


def test_a_shard_that_falls_silent_in_mid_session_raises_after_the_timeout():
    script = Consuming(timeout=2)
    serve(script.first_fetch(), 1)
    assert (script.poll(), script.poll(1.9)) == ([0], [])
    with pytest.raises(mq.Unavailable):
        script.poll(0.2)


def test_a_reply_from_before_a_seek_is_dropped():
    script = Consuming()
    stale = script.first_fetch()
    script.start(script.core.seek(("t", 0), 40))
    serve(stale, 3)
    serve(script.expect(), 1)
    assert script.poll() == [40]


def test_after_a_pause_fetching_resumes_from_the_position_and_its_epoch():
    script = Consuming()
    serve(script.first_fetch(), 3, epoch=2)
    serve(script.expect(), 3, epoch=5)
    assert script.poll(most=2) == [0, 1]
    script.start(script.core.set_paused([], True))
    script.take()
    assert (script.poll(1), script.take()) == ([], [])
    script.start(script.core.set_paused([], False))
    assert script.expect().positions[0][2:] == (2, 2)


@pytest.mark.parametrize(
    ("notice", "resumed", "words"),
    [(fetch.Expired(30), 30, "25 records to retention"), (fetch.Diverged(0, 3), 3, "2 records")],
)
@pytest.mark.parametrize("mode", ["log", "raise"])
def test_lost_records_are_counted_after_the_ones_before_them(notice, resumed, words, mode, caplog):
    script = Consuming(FetchSettings(on_data_loss=mode))
    serve(script.first_fetch(), 5)
    notify(script.expect(), notice)
    assert script.poll() == [0, 1, 2, 3, 4]
    if mode == "raise":
        with pytest.raises(mq.OffsetOutOfRange, match=words):
            script.poll()
    else:
        assert words in caplog.text
    assert script.expect().positions[0].offset == (5 if mode == "raise" else resumed)


def test_earliest_loses_nothing_when_retention_moves_before_the_first_read():
    script = Consuming(FetchSettings(on_data_loss="raise"))
    notify(script.first_fetch(), fetch.Expired(30))
    serve(script.expect(), 1)
    assert script.poll() == [30]


@pytest.mark.parametrize(("log_start", "lost"), [(20, 0), (25, 5)])
def test_earliest_loses_only_what_was_written_after_it_began(log_start, lost):
    script = Consuming()
    script.offsets = offsets(10, 20)
    script.start(script.core.assignment())
    notify(script.first_fetch(), fetch.Expired(log_start))
    if lost:
        with pytest.raises(mq.OffsetOutOfRange) as raised:
            script.poll()
        assert (raised.value.partition, raised.value.count) == (("t", 0), lost)
    assert script.expect().positions[0].offset == 20


def test_a_reader_that_has_waited_at_an_empty_partition_loses_what_expires():
    script = Consuming()
    script.first_fetch().reply(b"")
    notify(script.expect(), fetch.Expired(30))
    with pytest.raises(mq.OffsetOutOfRange, match="lost 30 records"):
        script.poll()


def test_a_seek_to_earliest_loses_nothing_either():
    script = Consuming()
    serve(script.first_fetch(), 1)
    script.offsets = offsets(0, 40)
    script.take()
    script.start(script.core.seek(("t", 0), "earliest"))
    notify(script.expect(), fetch.Expired(30))
    serve(script.expect(), 1)
    assert script.poll() == [30]


def test_what_lies_past_the_end_of_reading_is_not_counted_as_lost():
    script = Consuming(FetchSettings(until=7), start=2)
    notify(script.first_fetch(), fetch.Expired(30))
    with pytest.raises(mq.OffsetOutOfRange, match="lost 5 records"):
        script.poll()


def test_damage_is_raised_after_the_good_records_and_can_be_passed():
    script = Consuming()
    serve(script.first_fetch(), 2, 2, 2, damaged=1)
    assert script.poll() == [0, 1]
    with pytest.raises(mq.CorruptRecord, match="offset 2"):
        script.poll()
    script.take()
    script.start(script.core.seek(("t", 0), 4))
    serve(script.expect(), 2)
    assert script.poll() == [4, 5]


def test_a_refusal_is_retried_with_the_new_leader():
    script = Consuming()
    request = script.first_fetch()
    script.run(0.2)
    script.set_topic((3,), epoch=1)
    notify(request, fetch.Refused(Failure.of(NotLeader("moved"))))
    retry = script.expect()
    assert (retry.node, retry.positions[0].leader_epoch) == (3, 1)


def test_a_leader_that_is_cut_off_but_answers_is_left_too():
    script = Consuming()
    request = script.first_fetch()
    script.stale[1] = script.metadata
    script.set_topic((2,), epoch=1)
    while request.node == 1:
        assert script.now < 5
        script.run(0.5)
        request.reply(b"")
        request = script.take()[-1]


def test_a_partition_without_a_leader_raises_across_short_polls_and_holds_up_no_other():
    script = Consuming(leaders=(1, None), timeout=2)
    request = script.first_fetch()
    while script.now < 1.8:
        serve(request, 1)
        assert len(script.poll()) == 1
        assert script.poll(0.1) == []
        request = script.expect()
    for _ in range(2):
        with pytest.raises(mq.Unavailable, match=r"Partition 1 .* has no leader"):
            script.poll(0.3)
    serve(request, 1)
    assert len(script.poll()) == 1


def test_no_broker_raises_across_short_polls():
    script = Consuming(timeout=2)
    script.listeners.clear()
    assert script.poll(1.5) == []
    with pytest.raises(mq.Unavailable, match="No broker answers at node-1:7650"):
        script.poll(1)
    with pytest.raises(mq.Unavailable):
        script.poll(0.1)


def test_an_outage_does_not_look_like_a_pattern_without_matches():
    script = Consuming(pattern=re.compile("other"), timeout=2)
    assert script.poll(10) == []
    script.silent = {1, 2, 3}
    with pytest.raises(mq.Unavailable):
        script.poll(10)


def test_an_added_partition_that_has_lost_its_first_records_says_so():
    script = Consuming(start="latest")
    script.offsets = offsets(3, 9)
    assert script.first_fetch().positions[0].offset == 9
    script.set_topic((1, 2))
    notify(script.expect(within=5), fetch.Expired(3))
    with pytest.raises(mq.OffsetOutOfRange, match=r"Partition 1 .* lost 3 records"):
        script.poll()


def test_a_deleted_topic_is_an_error_and_its_successor_is_read_from_the_beginning():
    script = Consuming(start=50)
    script.first_fetch()
    script.set_topic((1,), topic_id=8)
    with pytest.raises(mq.UnknownTopic, match="deleted"):
        script.poll(5)
    assert script.first_fetch().positions[0][::2] == ((8, 0), 0)


def test_a_time_to_stop_that_is_still_to_come_is_waited_for():
    script = Consuming(FetchSettings(AtTime(5000), until_due=5.0))
    serve(script.first_fetch(), 2, timestamp=4000)
    assert script.poll() == [0, 1]
    script.offsets = offsets(0, 2, at_time=2)
    waiting = script.start(script.core.poll(PollRequest(math.inf)))
    script.run(10, until=lambda: waiting.done)
    assert (script.now, waiting.result()) == (5.0, None)


def test_a_record_past_the_time_to_stop_ends_reading():
    script = Consuming(FetchSettings(AtTime(5000), until_due=5.0))
    serve(script.first_fetch(), 3, timestamp=[4999, 5000, 4000])
    assert script.poll() == [0]
    assert script.start(script.core.poll(PollRequest(1))).result() is None
