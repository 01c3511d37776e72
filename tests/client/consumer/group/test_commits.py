"""When a record is done, and what each commit mode stores."""

from contextlib import suppress

import pytest

import mq
from tests.client.consumer.members import offsets, stored_group, take
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


def test_a_group_goes_on_where_it_stopped_and_others_read_by_themselves(
    cluster, filled, join, group
):
    name = filled(10)
    with join(name) as first:
        assert offsets(take(first, 4)) == [0, 1, 2, 3]
    with join(name, until="end") as second:
        assert offsets(second) == [4, 5, 6, 7, 8, 9]
    with mq.Consumer(cluster.servers, name, group=f"{group}-other", until="end") as other:
        assert offsets(other) == list(range(10))


@pytest.mark.parametrize(
    ("read", "done"),
    [
        (lambda consumer: take(consumer, 6), 5),
        (lambda consumer: next(record for record in consumer if record.offset == 5), 5),
        (lambda consumer: [consumer.poll(30, 3), consumer.poll(30, 3)], 3),
        (lambda consumer: take(consumer.batches(3), 2), 3),
    ],
    ids=["next", "iteration", "poll", "batches"],
)
@pytest.mark.parametrize("ending", ["close", "exception", "block"])
def test_the_last_record_is_done_only_when_the_block_ends_well(
    filled, join, committed, read, done, ending
):
    with suppress(ZeroDivisionError), join(filled(10)) as consumer:
        read(consumer)
        if ending == "close":
            consumer.close()
        if ending == "exception":
            raise ZeroDivisionError
    assert committed() == [6 if ending == "block" else done]


def test_done_records_are_committed_while_the_caller_hangs(filled, join, committed):
    consumer = join(filled(10), commit_interval=0.02)
    take(consumer, 8)
    eventually(lambda: committed() == [7])


def test_a_list_from_several_partitions_is_done_as_a_whole(filled, join, committed):
    consumer = join(filled(5, partitions=3), commit_interval=0.01)
    assert len(next(consumer.batches(15, wait=30))) == 15
    consumer.close()
    assert committed() == [0, 0, 0]


def test_manual_commits_only_when_asked(filled, join, committed):
    name = filled(10)
    with join(name, commit="manual", commit_interval=0) as consumer:
        take(consumer, 3)
        consumer.commit()
        assert committed() == [3]
        consumer.commit({(name, 0): 1})
        take(consumer, 3)
    assert committed() == [1]


def test_a_commit_for_a_partition_that_is_not_owned_is_refused_whole(filled, join, committed):
    name = filled(3)
    consumer = join(name)
    consumer.assignment()
    with pytest.raises(mq.PartitionsLost, match="does not own"):
        consumer.commit({(name, 0): 2, (name, 1): 2})
    assert committed() == [0]


def test_a_commit_carries_the_leader_epoch(cluster, filled, join, group):
    with join(filled(10)) as consumer:
        take(consumer, 4)
    (progress,) = stored_group(cluster.servers, group).partitions
    assert progress.committed.leader_epoch is not None


def test_before_commits_first_and_gives_back_the_rest_on_closing(filled, join, committed):
    consumer = join(filled(500), commit="before")
    for record in consumer:
        if record.offset % 50 == 0:
            assert committed()[0] > record.offset
        if record.offset == 200:
            break
    assert offsets(consumer.poll(30, 2)) == [201, 202]
    consumer.commit()
    assert next(consumer).offset == 203
    assert committed()[0] > 203
    consumer.close()
    assert committed() == [204]


def test_before_commits_exactly_the_list_that_it_returns(filled, join, committed):
    consumer = join(filled(20), commit="before")
    assert len(consumer.poll(30, 7)) == 7
    assert committed() == [7]


def test_rewind_goes_back_to_the_first_record_not_done(cluster, filled, join):
    name = filled(10)
    with mq.Consumer(cluster.servers, name) as alone:
        for consumer in alone, join(name):
            take(consumer, 3)
            consumer.rewind()
            assert offsets(consumer.poll(30, 3)) == [2, 3, 4]
            consumer.rewind()
            assert next(consumer).offset == 2


def test_rewind_with_manual_commits_goes_back_to_the_last_one(filled, join):
    consumer = join(filled(10), commit="manual")
    take(consumer, 2)
    consumer.commit()
    take(consumer, 5)
    consumer.rewind()
    assert next(consumer).offset == 2


def test_a_commit_in_on_revoke_leaves_out_the_record_that_raised(filled, join, committed):
    consumer = join(filled(10), commit="manual", on_revoke=lambda _: consumer.commit())
    with suppress(ZeroDivisionError), consumer:
        for record in consumer:
            1 / (4 - record.offset)
    assert committed() == [4]


def test_start_is_stored_on_assignment_and_applies_only_once(filled, join, producer, committed):
    name = filled(5)
    with join(name, start="latest", commit="manual") as first:
        first.assignment()
        assert committed() == [5]
    producer.send(name, "late").result()
    with join(name, start="latest", until="end") as second:
        assert [record.value for record in second] == [b"late"]


def test_partitions_added_later_are_read_from_their_beginning(filled, join, admin, producer):
    name = filled(5)
    consumer = join(name, start="latest")
    consumer.assignment()
    admin.add_partitions(name, 2)
    producer.send(name, "first", partition=1).result()
    assert next(consumer).value == b"first"


def test_a_break_loses_no_record(cluster, filled, join):
    name = filled(10)
    with mq.Consumer(cluster.servers, name, until="end") as alone:
        for consumer in alone, join(name, until="end"):
            for _ in consumer:
                break
            assert offsets(consumer) == list(range(1, 10))


def test_a_stop_commits_nothing_that_was_fetched_ahead(filled, join, committed):
    with join(filled(100)) as consumer:
        for record in consumer:
            if record.offset == 9:
                consumer.stop()
    assert committed() == [10]


def test_a_pause_repeats_nothing_and_keeps_the_partitions(filled, join, producer):
    name = filled(3)
    consumer = join(name)
    consumer.assignment()
    producer.send(name, "more").result()
    assert len(next(consumer.batches(4, wait=30))) == 4
    consumer.pause()
    producer.send(name, "last").result()
    assert consumer.poll(0.05) == []
    assert consumer.assignment() == {(name, 0)}
    consumer.resume()
    assert next(consumer).value == b"last"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"group": ""}, "not a valid group name"),
        ({"group": 7}, "is a str"),
        ({"group": "g", "commit": "auto"}, "'after', 'before' or 'manual'"),
        ({"group": "g", "partitions": [0]}, "shares out all partitions"),
        ({"group": "g", "session_timeout": 10_000}, "from 1 to 1,800 seconds"),
        ({"group": "g", "max_poll_interval": 0}, "max_poll_interval"),
        ({"group": "g", "on_revoke": "print"}, "on_revoke is a function"),
        ({"instance_id": "a"}, "needs a group"),
        ({"commit": "before"}, "needs a group"),
        ({"on_assign": print}, "needs a group"),
    ],
)
def test_options_that_cannot_work_are_refused(options, advice):
    with pytest.raises(mq.InvalidConfig, match=advice):
        mq.Consumer(topics="orders", **options)


def test_a_commit_needs_a_group():
    with mq.Consumer(topics="orders") as consumer, pytest.raises(mq.InvalidConfig, match="group="):
        consumer.commit()
