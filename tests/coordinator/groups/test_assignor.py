from collections import Counter
from random import Random

import pytest

from mq.coordinator.groups import assignor
from mq.protocol.metadata import PartitionId


def run(subscriptions, counts, owners=None, in_transit=()):
    """The assignment, and the steps of each slice."""
    work, steps = assignor.assign(subscriptions, counts, owners or {}, in_transit), []
    while True:
        try:
            steps.append(next(work))
        except StopIteration as end:
            return end.value, steps


def assign(*arguments):
    return run(*arguments)[0]


def random_case(random, alike):
    counts = {topic: random.randint(1, 12) for topic in range(1, random.randint(2, 7))}
    subscriptions = {
        f"m{n}": list(counts)
        if alike
        else random.sample(list(counts), random.randint(1, min(3, len(counts))))
        for n in range(random.randint(1, 9))
    }
    everyone = [*subscriptions, "gone"]
    weights = [random.random() ** 3 for _ in everyone]
    owners = {
        PartitionId(topic, number): random.choices(everyone, weights)[0]
        for topic, count in counts.items()
        for number in range(count)
        if random.random() < 0.8
    }
    return subscriptions, counts, owners


def lightest_within_reach(member, subscriptions, target):
    loads, reached, edge = Counter(target.values()), {member}, {member}
    while edge:
        topics = {partition.topic_id for partition, owner in target.items() if owner in edge}
        edge = {each for each, read in subscriptions.items() if topics & set(read)} - reached
        reached |= edge
    return min(loads[each] for each in reached)


@pytest.mark.parametrize("alike", [True, False])
def test_every_partition_goes_to_a_subscriber_and_no_chain_of_moves_would_do_better(alike):
    for seed in range(400):
        subscriptions, counts, owners = random_case(Random(seed), alike)
        target = assign(subscriptions, counts, owners)
        read = {topic for topics in subscriptions.values() for topic in topics}
        assert set(target) == {(topic, n) for topic in read for n in range(counts[topic])}, seed
        assert all(each.topic_id in subscriptions[owner] for each, owner in target.items()), seed
        for member, load in Counter(target.values()).items():
            assert load - lightest_within_reach(member, subscriptions, target) <= 1, seed
        assert assign(subscriptions, counts, target) == target, seed


def test_with_equal_subscriptions_no_more_partitions_move_than_must():
    for seed in range(400):
        subscriptions, counts, owners = random_case(Random(seed), alike=True)
        target = assign(subscriptions, counts, owners)
        share, extra = divmod(len(target), len(subscriptions))
        held = Counter(owner for owner in owners.values() if owner != "gone")
        can_stay = sum(
            min(n, share + (rank < extra)) for rank, (_, n) in enumerate(held.most_common())
        )
        assert sum(target[each] == owner for each, owner in owners.items()) == can_stay, seed


def test_the_order_of_the_input_does_not_matter():
    for seed in range(100):
        case = random_case(Random(seed), alike=False)
        assert assign(*case) == assign(*(dict(reversed(each.items())) for each in case))


def test_each_topic_is_spread_over_members_that_come_one_by_one():
    counts, target = {1: 12, 2: 12}, {}
    for size in (1, 2, 3):
        target = assign({f"m{n}": [1, 2] for n in range(size)}, counts, target)
    assert set(Counter((owner, each.topic_id) for each, owner in target.items()).values()) == {4}


def test_a_partition_in_transit_moves_before_one_that_is_being_read():
    owners = {PartitionId(1, number): "a" for number in range(2)}
    target = assign({"a": [1], "b": [1]}, {1: 2}, owners, {PartitionId(1, 0)})
    assert target == {PartitionId(1, 0): "b", PartitionId(1, 1): "a"}


@pytest.mark.parametrize("topics_each", [100, 20, 2])
def test_ten_thousand_partitions_take_few_steps_in_short_slices(topics_each):
    random, counts = Random(0), dict.fromkeys(range(1, 101), 100)
    members = min(1000, 20_000 // topics_each)
    subscriptions = {f"m{n}": random.sample(list(counts), topics_each) for n in range(members)}
    few = dict(list(subscriptions.items())[:10])
    target, steps = run(subscriptions, counts, assign(few, counts))
    assert len(target) == 10_000
    assert max(steps) < 50_000
    assert sum(steps) < 5_000_000
