"""The store as one SQLite file, which the nodes of one host can share."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from mq.coordinator.store.contract import (
    TIMEOUT_SECONDS,
    StoreUnavailable,
    Values,
    check_limits,
    key_range,
)
from mq.coordinator.store.location import SqliteLocation
from mq.protocol.errors import InvalidConfig, UnsupportedVersion

_APPLICATION_ID = int.from_bytes(b"mqst")
_VERSION = 1
_HOPELESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)


class SqliteStore:
    def __init__(self, location: SqliteLocation) -> None:
        self.name = str(location)
        self._prepared = False
        try:
            self._database = sqlite3.connect(
                location.path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._prepare()
        except sqlite3.Error as error:
            # Anything else, such as another node's lock, is left for the first call to report.
            if error.sqlite_errorcode & 0xFF in _HOPELESS:
                raise InvalidConfig(
                    f"Cannot use the store {self.name}: {error}. "
                    "Give store the path of mq's own file, in a folder that this user can write."
                ) from None

    def read(self, prefix: str) -> dict[str, bytes]:
        with self._available():
            query = "SELECT key, value FROM entries WHERE key >= ? AND key < ?"
            rows = self._database.execute(query, key_range(prefix))
            return {key.decode(): value for key, value in rows}

    def swap(self, expected: Values, writes: Values) -> bool:
        check_limits(expected, writes)
        with self._available(), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            if any(self._value_of(key) != value for key, value in expected.items()):
                return False
            for key, value in writes.items():
                if value is None:
                    database.execute("DELETE FROM entries WHERE key = ?", [key.encode()])
                else:
                    database.execute("REPLACE INTO entries VALUES (?, ?)", [key.encode(), value])
        return True

    def close(self) -> None:
        self._database.close()

    def _value_of(self, key: str) -> bytes | None:
        query = "SELECT value FROM entries WHERE key = ?"
        row = self._database.execute(query, [key.encode()]).fetchone()
        return row[0] if row else None

    @contextmanager
    def _available(self) -> Iterator[None]:
        try:
            if not self._prepared:
                self._prepare()
            yield
        except sqlite3.DatabaseError as error:
            raise StoreUnavailable(f"The store {self.name} is unavailable: {error}.") from None

    def _prepare(self) -> None:
        self._database.execute("PRAGMA synchronous = FULL")
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {_VERSION}")
            self._check_format()
        self._database.execute("PRAGMA journal_mode = WAL")
        self._prepared = True

    def _check_format(self) -> None:
        if self._database.execute("PRAGMA application_id").fetchall() != [(_APPLICATION_ID,)]:
            raise InvalidConfig(
                f"The store {self.name} is another program's database. Give store another path."
            )
        [(version,)] = self._database.execute("PRAGMA user_version")
        if version != _VERSION:
            raise UnsupportedVersion(
                f"The store {self.name} has format version {version}, and this release knows "
                f"{_VERSION}. Run the release that wrote it."
            )
