"""Where a cluster's metadata lives: SQLite on one host, etcd across several."""

from mq.cluster.supervision import CoordinatorSpec
from mq.coordinator.store.contract import MAX_WRITE_BYTES, MAX_WRITES, Store, StoreUnavailable
from mq.coordinator.store.location import SqliteLocation, parse_location

__all__ = ["MAX_WRITES", "MAX_WRITE_BYTES", "Store", "StoreUnavailable", "open_store"]


def open_store(spec: CoordinatorSpec) -> Store:
    """Raises `mq.Error` only for what waiting cannot cure. A store that is down still opens."""
    location = parse_location(spec.store)
    if isinstance(location, SqliteLocation):
        from mq.coordinator.store.sqlite import SqliteStore

        return SqliteStore(location)

    from mq.coordinator.store.etcd import EtcdStore, tls_context

    tls = tls_context(spec.store_ca_file, spec.store_cert_file, spec.store_key_file)
    return EtcdStore(location, tls)
