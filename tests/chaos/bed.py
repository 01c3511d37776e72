"""The test bed: three nodes and three etcd members, and how to tell that they are well."""

import shutil
from contextlib import ExitStack, contextmanager

import mq
from mq.testing import Cluster
from mq.transport.address import DEFAULT_PORT
from tests.chaos.disk import Disk
from tests.chaos.namespaces import CLIENTS, Namespaces
from tests.etcd import Etcd
from tests.faults.load import PATIENCE_SECONDS
from tests.waiting import eventually

NODES = (1, 2, 3)
NODE_HOSTS = {node_id: f"node-{node_id}" for node_id in NODES}
ETCD_HOSTS = ("etcd-0", "etcd-1", "etcd-2")
ALL_HOSTS = (*NODE_HOSTS.values(), *ETCD_HOSTS, CLIENTS)
SHARDS = 2


class Bed:
    """A context manager. The logs stay in `folder`, and after an exception the nodes' data too.

    If `isolated`, each node and member has a network namespace, and each node a `Disk`.
    Otherwise all are on loopback. Nodes have two shards, a Kafka listener and default settings.
    """

    def __init__(self, folder, *, isolated):
        self.folder = folder
        self.namespaces = Namespaces(folder, ALL_HOSTS[:-1]) if isolated else None
        self.disks = {}

    def __enter__(self):
        with ExitStack() as cleanup:
            for node_id in NODES:
                self._mount_point(node_id).mkdir()
            settings = {node: {"data_dir": self._mount_point(node) / "data"} for node in NODES}
            etcd_options, prefixes = {}, {}
            if namespaces := self.namespaces:
                cleanup.enter_context(namespaces)
                etcd_options["hosts"] = [namespaces.addresses[host] for host in ETCD_HOSTS]
                etcd_options["prefixes"] = [namespaces.prefix(host) for host in ETCD_HOSTS]
                for node_id, host in NODE_HOSTS.items():
                    settings[node_id]["listen"] = f"{namespaces.addresses[host]}:{DEFAULT_PORT}"
                    settings[node_id]["kafka_listen"] = namespaces.addresses[host]
                    settings[node_id]["insecure"] = True
                    prefixes[node_id] = namespaces.prefix(host)
                    self.disks[node_id] = cleanup.enter_context(Disk(self._mount_point(node_id)))
                cleanup.push(self._save_disks)
            self.etcd = cleanup.enter_context(Etcd(self.folder, len(ETCD_HOSTS), **etcd_options))
            self.cluster = cleanup.enter_context(
                Cluster(
                    len(NODES),
                    SHARDS,
                    self.etcd.url,
                    kafka=True,
                    node_config=settings,
                    prefixes=prefixes,
                )
            )
            cleanup.callback(self._save_logs)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.__exit__(*exception)

    def describe(self, node_id):
        """The cluster as one node sees it."""
        with mq.Admin(self.cluster.address(node_id), timeout=2) as admin:
            return admin.describe_cluster()

    def await_view(self, node_id, condition):
        return eventually(
            lambda: condition(self.describe(node_id)), PATIENCE_SECONDS, ignoring=mq.Unavailable
        )

    def await_health(self):
        """Until every node sees full ISRs, and no damaged replica is being copied again."""
        ignored = AssertionError, mq.Unavailable
        eventually(self._assert_health, PATIENCE_SECONDS, ignored, interval=0.25)

    @contextmanager
    def dropping(self, *directions):
        """Each direction is a list of senders and a list of receivers."""
        for senders, receivers in directions:
            self.namespaces.drop(senders, receivers)
        yield
        self.namespaces.mend()

    def parted(self, some, others):
        return self.dropping((some, others), (others, some))

    def _mount_point(self, node_id):
        return self.folder / f"disk-{node_id}"

    def _assert_health(self):
        coordinators = set()
        for node_id in NODES:
            view = self.describe(node_id)
            coordinators.add(view.coordinator)
            assert all(node.alive for node in view.nodes), f"node {node_id} sees {view.nodes}"
            for topic in view.topics:
                for each in topic.partitions:
                    is_whole = each.leader and len(each.isr) == len(each.replicas)
                    assert is_whole, f"node {node_id} sees {topic.name} at {each}"
            aside = list(self.cluster.data_dir(node_id).glob("partitions/*.aside"))
            assert not aside, f"{aside} is still set aside"
        assert len(coordinators) == 1, f"the nodes follow the coordinators {coordinators}"
        with mq.Admin(self.cluster.servers, timeout=2) as admin:
            store_error = admin.describe_coordinator().store_error
        assert not store_error, store_error
        return True

    def _save_logs(self):
        for node_id in NODES:
            (self.folder / f"node-{node_id}.log").write_text(self.cluster.log(node_id))

    def _save_disks(self, error_type, *exception):
        if error_type:
            for node_id in NODES:
                if (data := self._mount_point(node_id) / "data").exists():
                    sockets = shutil.ignore_patterns("*.sock")
                    shutil.copytree(data, self.folder / f"data-{node_id}", ignore=sockets)


def peers_of(node_id):
    return [host for other, host in NODE_HOSTS.items() if other != node_id]


def witness_of(node_id):
    """A node to ask while this one is harmed."""
    return node_id % len(NODES) + 1
