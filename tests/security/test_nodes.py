"""The ports between nodes, a node's own key, and what it leaves on its machine."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import zmq

import mq
from mq.node.config import NodeConfig
from mq.testing import Cluster
from mq.transport.address import Address
from mq.transport.keys import Key, public_bytes, read_key, write_key
from tests.secured import NO_TIMEOUT, User, root
from tests.waiting import eventually


def handshake(address, key):
    """The event that ends it."""
    ends = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.curve_serverkey = public_bytes(key.cluster)
        dealer.curve_publickey, dealer.curve_secretkey = public_bytes(key.public), key.secret
        with dealer.get_monitor_socket(ends) as monitor:
            dealer.connect(f"tcp://{address}")
            assert monitor.poll(30_000)
            event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
            dealer.disable_monitor()
            return event


def test_the_ports_for_nodes_admit_the_cluster_key_alone(secured):
    administrator = read_key(Path(User(secured, admin={"cluster": True}).file))
    for role in ("coordinator", "shard-0"):
        connections = psutil.Process(secured.processes(1)[role]).net_connections()
        (address,) = {"{}:{}".format(*c.laddr) for c in connections if c.status == "LISTEN"}
        assert handshake(address, administrator) == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        cluster_key = read_key(Path(secured.credentials))
        assert handshake(address, cluster_key) == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_no_secret_is_in_a_log_a_command_line_or_the_store(secured):
    files = [Path(secured.credentials), Path(User(secured).file)]
    seen = [json.dumps(psutil.Process(pid).cmdline()).encode() for pid in secured.pids(1)]
    seen += [path.read_bytes() for path in secured.folder.glob("store.db*")]
    seen.append(secured.log(1).encode())
    for secret in (read_key(file).secret for file in files):
        assert not any(form in text for text in seen for form in (secret, secret.hex().encode()))


def test_a_nodes_files_and_socket_are_its_users_alone(secured):
    data = secured.data_dir(1)
    for path in (data, data / "coordinator.sock", data / "partitions", secured.folder / "store.db"):
        assert not path.stat().st_mode & 0o077, path


def test_a_secured_node_refuses_a_data_folder_that_everybody_can_write(tmp_path):
    tmp_path.chmod(0o777)
    cluster = Cluster(config={"data_dir": tmp_path}, secure=True)
    with pytest.raises(mq.Unavailable, match=f"chmod o-w {tmp_path}"), cluster:
        pass


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "mq1.test"])
def test_listening_beyond_loopback_needs_a_key_or_insecure(host, tmp_path):
    settings = {"listen": Address(host, 7650), "advertise": Address("mq1.test", 0)}
    with pytest.raises(mq.InvalidConfig, match="--insecure"):
        NodeConfig(**settings)
    write_key(tmp_path / "key", Key.generate())
    NodeConfig(**settings, key_file=tmp_path / "key")
    NodeConfig(**settings, insecure=True)


def test_rules_outlast_a_failover_a_stray_node_and_a_new_cluster_key(tmp_path):
    write_key(new_file := tmp_path / "new.key", new_key := Key.generate())
    with Cluster(nodes=3, secure=True) as cluster:
        user = User(cluster, admin={"topics": "t", "groups": "g"})
        with root(cluster) as admin, user.producer() as producer:
            admin.create_topic("t", partitions=3)
            for partition in range(3):
                producer.send("t", b"before", partition=partition).result()
            cluster.kill(lost := admin.describe_cluster().coordinator)
            for partition in range(3):
                producer.send("t", b"after", partition=partition).result()
            eventually(lambda: admin.describe_cluster().coordinator != lost)

            with pytest.raises(mq.Unavailable, match="Give every node the same key_file"):
                cluster.start(lost, config={"key_file": new_file})
            assert [each.name for each in admin.list_principals()] == [user.name]

        for node_id in cluster.ids:
            cluster.kill(node_id)
        file = Path(user.file)
        file.write_text(file.read_text().replace(read_key(file).cluster, new_key.public))
        with user.consumer("t", group="g", until="end") as consumer, ThreadPoolExecutor() as pool:
            # It knocks while the nodes know no keys yet, and must not take that for a refusal.
            first = pool.submit(consumer.poll, NO_TIMEOUT)
            try:
                for node_id in cluster.ids:
                    cluster.start(node_id, wait=False, config={"key_file": new_file})
                assert len([*first.result(60), *consumer]) == 6
            finally:
                consumer.stop()
