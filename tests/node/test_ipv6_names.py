"""Host names that have only an IPv6 address, in a network and an /etc/hosts of the test's own."""

import os
import sys
import threading
from pathlib import Path

import pytest
import urllib3
from confluent_kafka import Producer as KafkaProducer

import mq
from mq.testing import Cluster
from tests.chaos.namespaces import obstacle, run_tool
from tests.etcd import Etcd, require_etcd
from tests.waiting import eventually


def test_nodes_clients_metrics_and_etcd_go_by_names_with_only_an_ipv6_address(tmp_path):
    require_etcd()
    if reason := obstacle():
        pytest.skip(reason)
    inside = ["unshare", "--net", "--mount", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*inside, sys.executable, "-m", "tests.node.test_ipv6_names", tmp_path]
    run_tool(*map(str, command))


def in_namespaces(folder):
    assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt")
    hosts = Path(folder) / "hosts"
    hosts.write_text("127.0.0.1 localhost both\n::1 six both\n")
    run_tool("mount", "--bind", str(hosts), "/etc/hosts")
    settings = {
        node_id: {
            "listen": f"{host}:{7000 + node_id}",
            "kafka_listen": f"six:{9000 + node_id}",
            "metrics_listen": f"six:{8000 + node_id}",
            "insecure": True,
        }
        for node_id, host in {1: "six", 2: "six", 3: "both"}.items()
    }
    with (
        Etcd(Path(folder), hosts=["[::1]"]) as etcd,
        Cluster(3, store=f"etcd://six:{etcd.ports[0]}", node_config=settings) as cluster,
    ):
        with mq.Admin("both:7003") as admin:
            admin.create_topic("orders", config={"min.insync.replicas": 3})

        with mq.Producer("late:7001") as producer, hosts.open("a", buffering=1) as file:
            threading.Timer(0.5, file.write, ["::1 late\n"]).start()
            producer.send("orders", b"from the SDK").result()

        kafka = KafkaProducer({"bootstrap.servers": "six:9001"})
        kafka.produce("orders", b"from Kafka's client")
        assert kafka.flush(60) == 0
        with mq.Consumer("six:7002", "orders", until="end") as consumer:
            assert {each.value for each in consumer} == {b"from the SDK", b"from Kafka's client"}
        eventually(lambda: b"orders" in urllib3.request("GET", cluster.metrics_url(1)).data)


if __name__ == "__main__":
    in_namespaces(sys.argv[1])
