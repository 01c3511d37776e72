"""The group calls of `Admin`."""

import time
from datetime import UTC, datetime

import pytest

import mq
from tests.client.consumer.members import offsets, take

pytestmark = pytest.mark.transport("tcp")


def test_describe_shows_owners_and_lag_with_the_worst_first(
    new_topic, producer, join, admin, group
):
    name, hour_ago = new_topic(3), int(time.time() - 3600) * 1000
    for partition, age in (0, 0), (2, 10**7), (2, 0), (2, 0), (2, -(10**6)):
        producer.send(name, "x", partition=partition, timestamp=hour_ago - age)
    producer.flush()
    consumer = join(name, commit="manual", instance_id="a")
    consumer.commit({(name, 2): 1})
    consumer.assignment()
    described = admin.describe_group(group)
    (member,) = described.members
    assert (member.instance_id, member.topics) == ("a", [name])
    rows = [(p.partition, p.committed, p.lag, p.lag_seconds // 600) for p in described.partitions]
    assert rows == [(2, 1, 3, 6), (0, 0, 1, 6), (1, 0, 0, 0)]
    assert {each.member for each in described.partitions} == {member.id}


def test_seek_goes_to_each_kind_of_place(new_topic, producer, join, admin, group, committed):
    name = new_topic(2)
    for second in range(5):
        for partition in 0, 1:
            producer.send(name, "x", partition=partition, timestamp=second * 1000)
    producer.flush()
    made = admin.seek_group(group, "latest", [name])
    assert made == [mq.OffsetChange(name, 0, None, 5), mq.OffsetChange(name, 1, None, 5)]
    for to, offset in ("earliest", 0), (-1, 4), (-9, 0), (datetime.fromtimestamp(1.5, UTC), 2):
        admin.seek_group(group, to)
        assert committed() == [offset, offset]
    assert admin.seek_group(group, 4, partitions=[1]) == [mq.OffsetChange(name, 1, 2, 4)]
    assert admin.seek_group(group, "latest", dry_run=True)[0].after == 5
    assert sorted(offsets(join(name, until="end"))) == [2, 3, 4, 4]


def test_seek_refuses_what_is_ambiguous_or_not_there(filled, admin, group, committed):
    name = filled(3, partitions=2)
    with pytest.raises(mq.UnknownGroup):
        admin.seek_group(group, "earliest")
    admin.seek_group(group, "latest", name)
    with pytest.raises(mq.InvalidConfig, match="each of 2 partitions"):
        admin.seek_group(group, 1)
    with pytest.raises(mq.InvalidConfig, match="from 0 to 3"):
        admin.seek_group(group, 4, partitions=[0])
    with pytest.raises(mq.UnknownTopic, match="no partition 2"):
        admin.seek_group(group, "earliest", partitions=[0, 2])
    with pytest.raises(mq.InvalidConfig, match="time zone"):
        admin.seek_group(group, datetime(2026, 1, 1))
    assert committed() == [3, 3]


def test_a_group_with_members_is_neither_sought_nor_deleted(filled, join, admin, group):
    with join(filled(3)) as consumer:
        take(consumer, 2)
        with pytest.raises(mq.GroupInUse):
            admin.seek_group(group, "earliest")
        with pytest.raises(mq.GroupInUse):
            admin.delete_group(group)
    assert group in admin.list_groups()
    admin.delete_group(group)
    assert group not in admin.list_groups()
    with pytest.raises(mq.UnknownGroup):
        admin.describe_group(group)


def test_skip_passes_only_the_record_at_which_the_group_stands(filled, admin, group, committed):
    admin.seek_group(group, 1, name := filled(3))
    for wrong in 0, 2, 3:
        with pytest.raises(mq.InvalidConfig):
            admin.skip_record(group, name, 0, wrong)
    assert admin.skip_record(group, name, 0, 1).value == b"0:1"
    assert committed() == [2]
