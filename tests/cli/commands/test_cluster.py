from mq import Admin
from mq.testing import Cluster
from tests.cli.running import Mq, read_until
from tests.waiting import eventually


def test_status_shows_the_nodes(mq, cluster):
    rows = [line.split()[:3] for line in mq("cluster", "status").lines]
    assert ["1", cluster.servers, "up"] in rows
    assert ["Coordinator", "node", "1"] in rows


def test_an_operator_is_led_from_a_lost_leader_back_to_health(tmp_path):
    with Cluster(3, directory=tmp_path) as cluster, Admin(cluster.servers) as admin:
        mq = Mq(cluster.servers)

        def partition():
            return admin.describe_cluster().topics[0].partitions[0]

        created = mq("topic", "create", "t", "-r", 2)
        assert "writes stop while either is down" in created.err
        admin.alter_topic("t", {"min.insync.replicas": 1})
        assert mq("topic", "move", "t", "-p", 0, "--replicas", "2,3").code == 0
        eventually(lambda: partition().replicas == sorted(partition().isr) == [2, 3])

        cluster.stop(3)
        eventually(lambda: partition().isr == [2])
        cluster.stop(2)
        cluster.start(3)
        eventually(lambda: partition().leader is None)
        failing = mq("cluster", "health")
        assert failing.code == 1
        assert b"waits for node 2" in failing.out
        assert b"mq cluster elect --accept-loss" in failing.out

        assert "--yes" in mq("cluster", "elect", "--accept-loss").refusal(2)
        elected = mq("cluster", "elect", "--accept-loss", "--yes", "--json")
        assert elected.json() == [{"topic": "t", "partition": 0, "leader": 3}]

        with mq.start("cluster", "health", "--wait") as waiting:
            read_until(waiting.stderr, "Node 2")
            cluster.start(2)
            assert waiting.wait() == 1
            assert b"may have been lost from t/0" in waiting.stdout.read()

        assert "--yes" in mq("cluster", "acknowledge").refusal(2)
        assert "an operator accepted the loss" in mq("cluster", "acknowledge", "--yes").lines[1]
        assert mq("cluster", "health", "--wait").code == 0
