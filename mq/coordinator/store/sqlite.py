"""The store as one SQLite file, which the nodes of one host can share."""

import math
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mq.coordinator.store.contract import (
    TIMEOUT_SECONDS,
    StoreDamaged,
    StoreUnavailable,
    Values,
    check_limits,
    key_range,
)
from mq.coordinator.store.location import SqliteLocation
from mq.log import LocalDisk, SpareFile
from mq.protocol.errors import InvalidConfig, UnsupportedVersion

_APPLICATION_ID = int.from_bytes(b"mqst")
_VERSION = 1
_HOPELESS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
"""The last is a statement that does not fit the schema."""

_SPARE_BYTES = 2 << 20
_RENEW_SECONDS = 1.0


class SqliteStore:
    def __init__(self, location: SqliteLocation) -> None:
        self.name = str(location)
        self._path = location.path
        self._prepared = False
        self._spare_path = Path(f"{location.path}-spare")
        self._spare = SpareFile(LocalDisk(), self._spare_path, _SPARE_BYTES)
        self._renew_at = -math.inf
        try:
            _create_private(location.path)
            self._database = sqlite3.connect(
                location.path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._prepare()
        except UnicodeDecodeError:
            raise self._damaged("its schema is not text") from None
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_CORRUPT:
                raise self._damaged(error) from None
            # Anything else, such as another node's lock, is left for the first call to report.
            if error.sqlite_errorcode & 0xFF in _HOPELESS:
                raise InvalidConfig(
                    f"Cannot use the store {self.name}: {error}. "
                    "Give store the path of mq's own file, in a folder that this user can write. "
                    "If this is that file and it is damaged, move it away and run "
                    "`mq store rebuild`."
                ) from None

    def read(self, prefix: str) -> dict[str, bytes]:
        with self._available():
            query = "SELECT key, value FROM entries WHERE key >= ? AND key < ?"
            rows = self._database.execute(query, key_range(prefix)).fetchall()
            if not all(isinstance(cell, bytes) for row in rows for cell in row):
                raise self._damaged("an entry has the wrong type")
            return {key.decode(): value for key, value in rows}

    def swap(self, expected: Values, writes: Values) -> bool:
        check_limits(expected, writes)
        with self._available():
            swapped = self._swap_making_room(expected, writes)
        if time.monotonic() >= self._renew_at and self._path.name != ":memory:":
            self._renew_at = time.monotonic() + _RENEW_SECONDS
            _create_private(self._spare_path)
            self._spare.renew()
        return swapped

    def close(self) -> None:
        self._database.close()

    def _swap_making_room(self, expected: Values, writes: Values) -> bool:
        """Only a store that can write lets anybody delete a topic, so a full disk must not stop it.

        A checkpoint has the write-ahead log begin again in the space that it has. So the renewals
        of the lease use up nothing, however long the disk stays full.
        """
        has_checkpointed = False
        while True:
            try:
                return self._swap(expected, writes)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
                if has_checkpointed and not self._spare.give_slice():
                    raise
            with suppress(sqlite3.OperationalError):
                self._database.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
            has_checkpointed = True

    def _swap(self, expected: Values, writes: Values) -> bool:
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            if any(self._value_of(key) != value for key, value in expected.items()):
                return False
            for key, value in writes.items():
                if value is None:
                    database.execute("DELETE FROM entries WHERE key = ?", [key.encode()])
                else:
                    database.execute("REPLACE INTO entries VALUES (?, ?)", [key.encode(), value])
        return True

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
        except UnicodeDecodeError:
            raise self._damaged("a key is not text") from None
        except sqlite3.DatabaseError as error:
            # Python's own errors have no code. The one that can come is about undecodable text.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE:
                raise self._damaged(error) from None
            raise StoreUnavailable(f"The store {self.name} is unavailable: {error}.") from None

    def _damaged(self, cause: object) -> StoreDamaged:
        return StoreDamaged(
            f"The store {self.name} is damaged: {str(cause)[:160]!r}. Stop every node, move that "
            "file and its -wal and -shm files away, and run `mq store rebuild`."
        )

    def _prepare(self) -> None:
        self._database.execute("PRAGMA synchronous = FULL")
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB NOT NULL)")
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {_VERSION}")
            self._check_format()
            # A damaged index would hide entries without any error.
            if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise self._damaged(verdict)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._prepared = True
        _make_private(self._path)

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


def _create_private(path: Path) -> None:
    """SQLite gives its other files the mode of this one, and reports whatever fails here."""
    if path.name != ":memory:":
        with suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _make_private(path: Path) -> None:
    """For a store that was copied or restored under a wider mode."""
    for suffix in ("", "-wal", "-shm", "-spare"):
        with suppress(OSError):
            os.chmod(f"{path}{suffix}", 0o600)
