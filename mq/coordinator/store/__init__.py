"""Where a cluster's metadata lives: SQLite on one host, etcd across several."""

from mq.cluster.supervision import CoordinatorSpec
from mq.coordinator.store.contract import MAX_WRITE_BYTES, MAX_WRITES, Store, StoreUnavailable
from mq.coordinator.store.location import Location, SqliteLocation, parse_location

__all__ = [
    "MAX_WRITES",
    "MAX_WRITE_BYTES",
    "Store",
    "StoreUnavailable",
    "open_location",
    "open_store",
]


def open_store(spec: CoordinatorSpec) -> Store:
    files = spec.store_ca_file, spec.store_cert_file, spec.store_key_file
    return open_location(parse_location(spec.store), *files)


def open_location(
    location: Location, ca_file: str | None, cert_file: str | None, key_file: str | None
) -> Store:
    """Raises `mq.Error` only for what waiting cannot cure. A store that is down still opens."""
    if isinstance(location, SqliteLocation):
        from mq.coordinator.store.sqlite import SqliteStore

        return SqliteStore(location)

    from mq.coordinator.store.etcd import EtcdStore, tls_context

    return EtcdStore(location, tls_context(ca_file, cert_file, key_file))
