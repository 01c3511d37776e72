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
from mq.cli.health import diagnose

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


def test_partitions_with_one_trouble_share_a_finding():
    (finding,) = diagnose(cluster(isr=[1, 2], partitions=3000), WORKING).findings
    assert "3,000 partitions (orders/0, orders/1, orders/2 and 2,997 more)" in finding.cause


def test_past_loss_is_told_but_a_whole_cluster_is_still_healthy():
    loss = PossibleLoss(Election("orders", 0, 2), 1_769_850_000_000, "an empty disk was elected")
    diagnosis = diagnose(cluster(), CoordinatorStatus("sqlite:store.db", None, (loss,)))
    assert diagnosis.verdict == "healthy"
    assert "orders/0, most recently at 2026-01-31 09:00:00 UTC" in diagnosis.findings[0].cause


@pytest.mark.parametrize(("listening", "told"), [(1, ["on nodes 2 and 3"]), (3, [])])
def test_nodes_that_lack_the_kafka_listener_of_the_others_are_told(listening, told):
    described = cluster()
    for number in range(listening):
        described.nodes[number] = replace(described.nodes[number], kafka_address="host:9092")
    diagnosis = diagnose(described, WORKING)
    assert diagnosis.verdict == "healthy"
    for words, finding in zip(told, diagnosis.findings, strict=True):
        assert f"no Kafka listener {words}" in finding.cause
