import pytest
from msgspec.structs import replace

from mq import (
    ClusterDescription,
    CoordinatorStatus,
    Election,
    NodeInfo,
    PartitionDescription,
    PossibleLoss,
    TopicDescription,
)
from mq.monitor.health import diagnose
from mq.monitor.samples import ClusterSample
from mq.protocol.stats import FaultyReplica
from tests.monitor.samples import sample

WORKING = CoordinatorStatus("sqlite:store.db", None, ())


def cluster(dead=(), leader=1, replicas=(1, 2, 3), isr=(1, 2, 3), awaited=(), partitions=1):
    nodes = [NodeInfo(n, 1, f"host{n}:7650", n not in dead, 1, None) for n in (1, 2, 3)]
    described = [
        PartitionDescription(n, leader, [*replicas], [*isr], 2, [*awaited], None, None, None)
        for n in range(partitions)
    ]
    return ClusterDescription("id", nodes, 1, [TopicDescription("orders", {}, described)])


def test_a_whole_cluster_is_healthy():
    diagnosis = diagnose(cluster(), WORKING)
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", ())


@pytest.mark.parametrize(
    ("described", "coordinator", "verdict", "cause", "advice"),
    [
        (cluster(dead=[3], isr=[1, 2]), WORKING, "degraded", "Node 3 (host3:7650)", "Start it"),
        (cluster(isr=[1, 2]), WORKING, "degraded", "under-replicated", "health --wait"),
        (cluster(dead=[2, 3], isr=[1]), WORKING, "failing", "minimum ISR", "nodes 2 and 3"),
        (cluster(replicas=[1], isr=[1]), WORKING, "failing", "fewer replicas", "alter orders"),
        (
            cluster(dead=[2], leader=None, isr=[], awaited=[1, 2]),
            WORKING,
            "failing",
            "waits for nodes 1 and 2",
            "Bring back node 2. If that cannot be done, `mq cluster elect --accept-loss`",
        ),
        (cluster(), None, "degraded", "No coordinator", "check the store"),
        (cluster(), CoordinatorStatus("etcd://a", "refused", ()), "degraded", "refused", "store"),
    ],
)
def test_the_worst_trouble_comes_first_with_its_remedy(
    described, coordinator, verdict, cause, advice
):
    diagnosis = diagnose(described, coordinator)
    assert diagnosis.verdict == verdict
    assert cause in diagnosis.findings[0].cause
    assert advice in diagnosis.findings[0].advice


def test_no_election_is_offered_where_no_replica_is_up():
    gone = cluster(dead=[2, 3], leader=None, replicas=[2, 3], isr=[], awaited=[2, 3])
    assert diagnose(gone, WORKING).findings[0].advice == "Bring back nodes 2 and 3."


def test_no_loss_is_suggested_while_a_node_that_is_back_opens_its_logs():
    (finding,) = diagnose(cluster(leader=None, isr=[], awaited=[3]), WORKING).findings
    assert "health --wait" in finding.advice
    assert "--accept-loss" not in finding.advice


def test_partitions_with_one_trouble_share_a_finding():
    (finding,) = diagnose(cluster(isr=[1, 2], partitions=3000), WORKING).findings
    assert "3,000 partitions (orders/0, orders/1, orders/2 and 2,997 more)" in finding.cause


def test_a_possible_loss_counts_until_it_is_acknowledged():
    loss = PossibleLoss(Election("orders", 0, 2), 1_769_850_000_000, "an empty disk was elected")
    diagnosis = diagnose(cluster(), CoordinatorStatus("sqlite:store.db", None, (loss,)))
    assert diagnosis.verdict == "degraded"
    assert "orders/0, most recently at 2026-01-31 09:00:00 UTC" in diagnosis.findings[0].cause
    noted = CoordinatorStatus("sqlite:store.db", None, (replace(loss, acknowledged=True),))
    assert diagnose(cluster(), noted).findings == ()


@pytest.mark.parametrize(("listening", "told"), [(1, ["on nodes 2 and 3"]), (3, [])])
def test_nodes_that_lack_the_kafka_listener_of_the_others_are_told(listening, told):
    described = cluster()
    for number in range(listening):
        described.nodes[number] = replace(described.nodes[number], kafka_address="host:9092")
    diagnosis = diagnose(described, WORKING)
    assert diagnosis.verdict == "healthy"
    for words, finding in zip(told, diagnosis.findings, strict=True):
        assert f"no Kafka listener {words}" in finding.cause


def sampled(**on_node_3):
    samples = {1: sample(1), 2: sample(2), 3: sample(3, **on_node_3)}
    return ClusterSample(samples, {"host1:7650": "id"})


DAMAGED = (FaultyReplica("orders", 0, True, "a bad CRC"),)
FAILED = (FaultyReplica("orders", 0, False, "an I/O error"),)
LEADERLESS = cluster(leader=None, isr=[], awaited=[3])


@pytest.mark.parametrize(
    ("described", "found", "verdict", "advice"),
    [
        (cluster(), {"disk_full": True}, "degraded", "Free space"),
        (cluster(isr=[1, 2]), {"disk_full": True}, "degraded", "Free space"),
        (cluster(replicas=[1, 3], isr=[1, 3]), {"disk_full": True}, "failing", "Free space"),
        (cluster(), {"short_of_files": True}, "degraded", "LimitNOFILE"),
        (cluster(isr=[1, 2]), {"faults": FAILED}, "degraded", "restart node 3"),
        (cluster(leader=3, isr=[3]), {"faults": DAMAGED}, "failing", "mq log repair"),
        (LEADERLESS, {"faults": DAMAGED}, "failing", "mq log repair"),
        (LEADERLESS, {"faults": FAILED}, "failing", "restart that node"),
    ],
)
def test_what_only_a_node_knows_counts_and_waiting_is_not_advised(
    described, found, verdict, advice
):
    diagnosis = diagnose(described, WORKING, sampled(**found))
    assert diagnosis.verdict == verdict
    for finding in diagnosis.findings:
        assert advice in finding.advice
        assert "--wait" not in finding.advice


def test_a_node_that_counts_as_up_must_answer():
    assert diagnose(cluster(), WORKING, sampled()).verdict == "healthy"
    silent = ClusterSample({1: sample(1), 2: sample(2)}, {})
    (finding,) = diagnose(cluster(), WORKING, silent).findings
    assert (finding.verdict, finding.cause[:6]) == ("degraded", "Node 3")


def test_a_full_disk_that_the_isr_cannot_spare_is_failing():
    described = cluster(dead=[2], isr=[1, 3])
    worst = diagnose(described, WORKING, sampled(disk_full=True)).findings[0]
    assert worst.verdict == "failing"
    assert "Bring back node 2" in worst.advice
    assert "The disk is full on node 3" in worst.advice


def test_a_copy_that_a_move_has_yet_to_fill_does_not_make_up_for_a_full_disk():
    described = cluster(replicas=[1, 3, 2], isr=[1, 3])
    described.topics[0].partitions[0].newcomers.append(2)
    assert diagnose(described, WORKING).verdict == "healthy"
    assert diagnose(described, WORKING, sampled(disk_full=True)).verdict == "failing"


@pytest.mark.parametrize("field", ["group_error", "transaction_error"])
def test_an_internal_topic_that_refuses_every_request_is_failing(field):
    (finding,) = diagnose(cluster(), replace(WORKING, **{field: "Offset 7 is strange."})).findings
    assert finding.verdict == "failing"
    assert "Offset 7" in finding.cause
