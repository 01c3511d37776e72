"""Where a cluster's metadata lives: SQLite on one host, etcd across several."""

from mq.coordinator.store.contract import MAX_WRITE_BYTES, MAX_WRITES, Store, StoreUnavailable
from mq.coordinator.store.location import Location, SqliteLocation
from mq.process.supervision import StoreCredentials

__all__ = ["MAX_WRITES", "MAX_WRITE_BYTES", "Store", "StoreUnavailable", "open_store"]


def open_store(location: Location, credentials: StoreCredentials) -> Store:
    """Raises `mq.Error` only for what waiting cannot cure. A store that is down still opens."""
    if isinstance(location, SqliteLocation):
        from mq.coordinator.store.sqlite import SqliteStore

        return SqliteStore(location)

    from mq.coordinator.store.etcd import EtcdStore

    return EtcdStore(location, credentials)
