"""Key order through growths, across a failover and the loss of the store."""

import threading
from itertools import count

import mq
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.client.consumer.test_key_order import KEYS, by_key, in_order, send_rounds
from tests.waiting import eventually


def test_keys_keep_their_order_when_the_coordinators_node_dies_as_the_topic_grows(tmp_path):
    stop, rounds, handled = threading.Event(), count(), []
    with (
        Cluster(nodes=3, directory=tmp_path) as cluster,
        mq.Admin(cluster.servers) as admin,
        mq.Producer(cluster.servers) as producer,
        mq.Consumer(cluster.servers, "orders", group="billing") as first,
        mq.Consumer(cluster.servers, "orders", group="billing") as second,
    ):
        admin.create_topic("orders", 3)

        def send():
            while not stop.wait(0.02):
                send_rounds(producer, "orders", [next(rounds)])

        threads = [threading.Thread(target=c.run, args=[handled.append]) for c in (first, second)]
        threads.append(threading.Thread(target=send))
        for thread in threads:
            thread.start()
        try:
            eventually(lambda: handled)
            victim = admin.describe_cluster().coordinator
            admin.add_partitions("orders", 4)
            cluster.kill(victim)
            admin.add_partitions("orders", 8)
            eventually(lambda: any(record.partition == 7 for record in handled[-500:]))
            stop.set()
            threads[-1].join()
            producer.flush()
            sent = next(rounds)
            eventually(lambda: len({(r.key, r.value) for r in handled[:]}) == sent * KEYS)
        finally:
            stop.set()
            first.stop()
            second.stop()
            for thread in threads:
                thread.join()
        firsts = {(record.key, record.value): record for record in handled}
        assert by_key(firsts.values()) == in_order(sent)
        with mq.Consumer(cluster.servers, "orders", until="end") as late:
            assert by_key(late) == in_order(sent)


def test_boundaries_outlast_the_store(tmp_path):
    with Cluster(directory=tmp_path) as cluster:
        with mq.Admin(cluster.servers) as admin, mq.Producer(cluster.servers) as producer:
            admin.create_topic("orders", 2)
            send_rounds(producer, "orders", [0, 1])
            producer.flush()
            admin.add_partitions("orders", 3)
            send_rounds(producer, "orders", [2])
        cluster.stop(1)
        for file in cluster.folder.glob("store.db*"):
            file.unlink()
        store = f"sqlite:{cluster.folder}/store.db"
        assert Mq("")("store", "rebuild", "--to", store, "-y", cluster.data_dir(1)).code == 0
        cluster.start(1)
        with mq.Producer(cluster.servers) as producer:
            send_rounds(producer, "orders", [3])
        with mq.Consumer(cluster.servers, "orders", until="end") as consumer:
            assert by_key(consumer) == in_order(4)
