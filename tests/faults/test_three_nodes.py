"""Three nodes, harmed while clients use them."""

import shutil

import pytest

import mq
from mq.testing import Cluster
from tests.faults.load import Load
from tests.faults.observing import (
    LARGE,
    await_isr,
    create,
    describe,
    flip_a_bit,
    partitions,
    paused,
    segment_files,
    values,
)
from tests.records.batches import build_batch
from tests.waiting import eventually
from tests.wire_client import WireClient

ALL = (1, 2, 3)


@pytest.fixture
def cluster():
    with Cluster(nodes=3) as cluster:
        yield cluster


def lead_from(cluster, topic, node_id):
    """Make a node the leader of the one partition, so that reads come from its copy."""
    with mq.Admin(cluster.servers) as admin:
        admin.move_replicas(topic, 0, sorted(ALL, key=lambda other: other != node_id))
    eventually(lambda: partitions(cluster, topic)[0].leader == node_id)


def test_a_killed_leader_returns_with_an_empty_disk_and_then_leads_again(cluster):
    topic = create(cluster)
    with Load(cluster.servers, topic) as load:
        load.flows()
        leader = partitions(cluster, topic)[0].leader
        cluster.kill(leader)
        shutil.rmtree(cluster.data_dir(leader))
        load.flows()
        cluster.start(leader)
        await_isr(cluster, topic, ALL)
        eventually(lambda: partitions(cluster, topic)[0].leader == leader)
        load.flows()


def test_all_nodes_are_killed_and_the_last_to_return_has_an_empty_disk(cluster):
    topic = create(cluster, partitions=3)
    with Load(cluster.servers, topic) as load:
        load.flows()
        for node_id in ALL:
            cluster.kill(node_id)
        shutil.rmtree(cluster.data_dir(3))
        for node_id in ALL:
            cluster.start(node_id)
        await_isr(cluster, topic, ALL)
        load.flows()
    with mq.Admin(cluster.servers) as admin:
        assert admin.describe_coordinator().possible_losses == ()


def test_a_rolling_restart_fails_no_send(cluster):
    topic = create(cluster, partitions=3)
    with Load(cluster.servers, topic) as load:
        for node_id in ALL:
            assert cluster.stop(node_id) == 0
            load.flows()
            cluster.start(node_id)
            await_isr(cluster, topic, ALL)


def test_a_paused_coordinator_that_wakes_after_its_successor_changes_nothing(cluster):
    topic = create(cluster, partitions=3)
    with Load(cluster.servers, topic) as load:
        old = describe(cluster).coordinator
        with paused(cluster.processes(old)["coordinator"]):
            eventually(lambda: describe(cluster).coordinator != old)
            create(cluster, "made-meanwhile")
        create(cluster, "made-afterwards")
        load.flows()
    after = describe(cluster)
    assert {each.name for each in after.topics} == {topic, "made-meanwhile", "made-afterwards"}
    await_isr(cluster, topic, ALL)


def test_a_follower_returns_after_retention_has_passed_it(cluster):
    topic = create(cluster, config={"segment.bytes": "64KiB", "retention.bytes": "128KiB"})
    follower = partitions(cluster, topic)[0].replicas[-1]
    sent = [b"%d" % number + bytes(40_000) for number in range(20)]
    with mq.Producer(cluster.servers) as producer, mq.Admin(cluster.servers) as admin:
        producer.send(topic, sent[0]).result()
        cluster.stop(follower)
        for value in sent[1:]:
            producer.send(topic, value).result()
        eventually(lambda: admin.describe_topic(topic).partitions[0].start_offset > 1)
    cluster.start(follower)
    await_isr(cluster, topic, ALL)
    lead_from(cluster, topic, follower)
    kept = values(cluster, topic)
    assert 3 <= len(kept) < len(sent)
    assert kept == sent[-len(kept) :]


def test_a_flipped_bit_is_never_served_and_is_patched(cluster):
    topic = create(cluster)
    sent = [b"%d" % number * 100 for number in range(100)] + [LARGE]
    with mq.Producer(cluster.servers) as producer:
        producer.send_many(topic, sent)
    leader = partitions(cluster, topic)[0].leader
    (segment,) = segment_files(cluster, leader)
    whole = segment.read_bytes()
    flip_a_bit(segment, (len(whole) - len(LARGE)) // 2)

    assert values(cluster, topic) == sent

    eventually(
        lambda: [path.read_bytes() for path in segment_files(cluster, leader)] == [whole],
        ignoring=FileNotFoundError,
    )
    assert segment.name in cluster.log(leader)
    await_isr(cluster, topic, ALL)


def test_too_few_replicas_refuse_a_send_and_only_an_operator_accepts_loss(cluster):
    topic = create(cluster)
    last, *others = partitions(cluster, topic)[0].replicas
    with mq.Producer(cluster.servers) as producer:
        producer.send(topic, b"on all").result()
        cluster.stop(others[0])
        producer.send(topic, b"on two").result()
    cluster.stop(others[1])
    await_isr(cluster, topic, [last])
    # A producer would retry, and could not vouch for an attempt that its timeout cuts short.
    with WireClient(cluster.address(last)) as client:
        (refusal,) = client.produce(topic, build_batch([b"refused"]))
    assert (type(refusal), refusal.maybe_written) == (mq.NotEnoughReplicas, False)

    cluster.stop(last)
    cluster.start(others[0])
    eventually(lambda: set(partitions(cluster, topic)[0].awaited) == {last, others[1]})
    with mq.Admin(cluster.servers) as admin:
        (election,) = admin.elect_accepting_loss(topic)
        assert election.leader == others[0]
        assert len(admin.describe_coordinator().possible_losses) == 1
    cluster.start(last)
    assert values(cluster, topic) == [b"on all"]


def test_a_replica_moves_to_another_node_under_load(cluster):
    topic = create(cluster, replicas=1)
    (old,) = partitions(cluster, topic)[0].replicas
    new = old % 3 + 1
    with Load(cluster.servers, topic) as load, mq.Admin(cluster.servers) as admin:
        load.flows()
        admin.move_replicas(topic, 0, [new])
        eventually(lambda: partitions(cluster, topic)[0].replicas == [new])
        eventually(lambda: not segment_files(cluster, old))
        load.flows()
