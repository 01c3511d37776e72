from contextlib import ExitStack

import pytest

import mq
from tests.client.consumer.members import Worker


@pytest.fixture
def group(topic):
    return topic()


@pytest.fixture
def filled(new_topic, producer):
    """`filled(count, partitions=1)` gives a topic with so many records in each partition."""

    def fill(count, partitions=1):
        name = new_topic(partitions)
        for partition in range(partitions):
            for number in range(count):
                producer.send(name, f"{partition}:{number}", partition=partition)
        producer.flush()
        return name

    return fill


@pytest.fixture
def join(cluster, group):
    """`join(name, **options)` gives a member of the test's group, closed when the test ends."""
    with ExitStack() as members:

        def make(name, **options):
            consumer = mq.Consumer(cluster.servers, name, group=group, **options)
            members.callback(consumer.close)
            return consumer

        yield make


@pytest.fixture
def committed(admin, group):
    """`committed()` gives the group's offsets, in order of partition."""

    def offsets():
        partitions = admin.describe_group(group).partitions
        return [each.committed for each in sorted(partitions, key=lambda each: each.partition)]

    return offsets


@pytest.fixture
def spawn(cluster, group, tmp_path):
    """`spawn(name, **plan)` starts a member in a process of its own. All write to one journal."""
    with ExitStack() as workers:
        yield lambda name, **plan: workers.enter_context(
            Worker(cluster.servers, name, group, tmp_path / "journal", **plan)
        )
