"""A list is bounded by what its records expand to."""

import pytest

import mq

pytestmark = pytest.mark.transport("tcp", "shm")

COUNT, SIZE = 60, 900_000


@pytest.mark.parametrize("commit", ["after", "before"])
def test_a_poll_ends_at_16_mib_of_expanded_records(cluster, new_topic, join, committed, commit):
    with mq.Producer(cluster.servers, compression="lz4") as producer:
        producer.send_many(name := new_topic(), [bytes(SIZE)] * COUNT)
    consumer = join(name, commit=commit, until="end")
    sizes = [len(consumer.poll(30))]
    if commit == "before":
        assert committed() == sizes
    sizes += map(len, consumer.batches())
    assert (max(sizes), sum(sizes)) == ((16 << 20) // SIZE + 1, COUNT)
