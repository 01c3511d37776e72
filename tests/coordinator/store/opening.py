"""Opening a store as a coordinator process does."""

from mq.cluster.supervision import CoordinatorSpec
from mq.coordinator.store import open_store


def open_at(location, ca=None, cert=None, key=None):
    spec = CoordinatorSpec(
        node_id=1,
        supervisor_pid=0,
        pipe_fd=0,
        listener_fd=0,
        log_level="info",
        store=location,
        store_ca_file=ca and str(ca),
        store_cert_file=cert and str(cert),
        store_key_file=key and str(key),
        address="127.0.0.1:1",
        folder_id="folder",
        cluster_id=None,
        highest_revision=0,
    )
    return open_store(spec)
