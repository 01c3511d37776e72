import signal

import pytest

from mq import Admin, Producer, Unavailable
from mq.testing import Cluster
from tests.cli.running import Mq, read_until
from tests.faults.observing import segment_files


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("cluster", "rebalance", "--throttle", "0"), "as in 50MiB"),
        (("cluster", "remove", "1", "--dry-run"), "No live node would be left"),
        (("topic", "alter", "t", "-r", "2", "-c", "retention.ms=1d"), "separate commands"),
    ],
)
def test_a_mistake_gets_one_line(mq, words, advice):
    assert advice in mq(*words).refusal(2)


def test_an_operator_drains_changes_replicas_and_removes_a_dead_node(tmp_path):
    with Cluster(3, directory=tmp_path) as cluster, Admin(cluster.servers) as admin:
        mq = Mq(cluster.servers)
        admin.create_topic("t", 3, 1)
        with Producer(cluster.servers) as producer:
            for number in range(60):
                producer.send("t", bytes(10_000), partition=number % 3).result()
        assert "--force" in mq("cluster", "drain", 2).refusal(1)

        foreseen = mq("topic", "alter", "t", "-r", 2, "--dry-run", "--json").json()
        assert (len(foreseen["moves"]), foreseen["copy_bytes"] // 10_000) == (3, 60)
        with mq.start("topic", "alter", "t", "-r", 2, "--throttle", "1KiB/s") as first:
            read_until(first.stderr, "0 of 3 moves done")
            first.send_signal(signal.SIGINT)
            assert first.wait() == 130
            assert b"The moves go on" in first.stderr.read()
        assert b"change of t to 2 replicas has made 0 of 3 moves" in mq("cluster", "status").out
        again = mq("topic", "alter", "t", "-r", 2, "--throttle", "none")
        assert "is under way" in again.err
        assert again.err.endswith("is done, after 3 moves.\n")

        admin.alter_topic("t", {"min.insync.replicas": 1})
        assert len(mq("cluster", "drain", 3, "--json").json()["handovers"]) == 1
        assert "leads 1 partition" in mq("cluster", "undrain", 3).err

        cluster.stop(3)
        files = segment_files(cluster, 3)
        assert mq("cluster", "remove", 3, "--yes", "--json").json()["plan"]["state"] == "done"
        with pytest.raises(Unavailable, match="Node 3 was removed"):
            cluster.start(3)
        assert segment_files(cluster, 3) == files != []
