"""A leader that clients can reach and its peers cannot."""

import sys
from pathlib import Path

import mq
from tests.chaos.apart import run_apart
from tests.chaos.bed import NODE_HOSTS, SHARDS, Bed, peers_of
from tests.chaos.replicas import disagreements, folders, records
from tests.faults.load import PATIENCE_SECONDS
from tests.faults.observing import create, partitions, paused, values
from tests.waiting import eventually


def test_a_leader_cut_off_from_its_peers_acknowledges_nothing_and_drops_its_extra_records(tmp_path):
    run_apart("-m", "tests.chaos.test_cut_off_leader", tmp_path)


def cut_off_the_leader(bed):
    cluster = bed.cluster
    topic = create(cluster)
    old = partitions(cluster, topic)[0].leader

    def on_its_disk():
        return [record.value for record in records(folders(cluster, old)[topic, 0])]

    def await_on_its_disk(*expected):
        eventually(lambda: on_its_disk() == list(expected), ignoring=mq.CorruptRecord)

    # These clients are told of no other node, and all have used the old leader.
    options = {"servers": cluster.address(old), "timeout": PATIENCE_SECONDS}
    with (
        mq.Producer(**options) as safe,
        mq.Producer(**options, acks=1) as hasty,
        mq.Consumer(**options, topics=topic) as consumer,
    ):
        # With no follower to take it, a leader's first acks=1 is answered once the store knows.
        followers = [cluster.processes(node) for node in cluster.ids if node != old]
        with paused(*(each[f"shard-{n}"] for each in followers for n in range(SHARDS))):
            hasty.send(topic, b"before").result()
        assert next(consumer).value == b"before"
        bed.await_health()

        for member in bed.etcd.members:  # No election can come before the next two sends.
            bed.etcd.pause(member)
        with bed.parted([NODE_HOSTS[old]], peers_of(old)):
            assert hasty.send(topic, b"extra").result().offset == 1
            waiting = safe.send(topic, b"during")
            await_on_its_disk(b"before", b"extra", b"during")
            assert not waiting.done()
            for member in bed.etcd.members:
                bed.etcd.resume(member)

            assert waiting.result().offset == 1, "the old leader has it at offset 2"
            assert next(consumer).value == b"during"
            assert on_its_disk() == [b"before", b"extra", b"during"]
            assert disagreements(cluster)

    await_on_its_disk(b"before", b"during")
    bed.await_health()
    eventually(lambda: partitions(cluster, topic)[0].leader == old)
    assert values(cluster, topic) == [b"before", b"during"]
    eventually(lambda: not disagreements(cluster))
    with mq.Admin(cluster.servers) as admin:
        (loss,) = admin.describe_coordinator().possible_losses
    assert "drops offsets 1 to 2" in loss.cause


if __name__ == "__main__":
    with Bed(Path(sys.argv[1]), isolated=True) as bed:
        cut_off_the_leader(bed)
