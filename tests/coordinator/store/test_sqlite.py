import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mq.coordinator.store import StoreUnavailable
from mq.protocol.errors import InvalidConfig, UnsupportedVersion
from tests.coordinator.store.opening import open_at

COUNT_TO_100_THEN_DIE = """
import os, sys
from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.location import parse_location
from mq.coordinator.store.sqlite import SqliteStore

store, done = SqliteStore(parse_location(sys.argv[1])), 0
while done < 100:
    try:
        old = store.read("count").get("count")
        done += store.swap({"count": old}, {"count": b"%d" % (int(old or 0) + 1)})
    except StoreUnavailable:
        pass
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def test_processes_that_create_and_share_one_file_lose_no_swap_even_if_killed(path):
    command = [sys.executable, "-c", COUNT_TO_100_THEN_DIE, f"sqlite:{path}"]
    processes = [subprocess.Popen(command) for _ in range(3)]
    assert [process.wait() for process in processes] == [-9] * 3
    with closing(open_at(f"sqlite:{path}")) as store:
        assert store.read("") == {"count": b"300"}


def test_a_held_write_lock_makes_swaps_unavailable_until_it_is_released(path):
    with closing(open_at(f"sqlite:{path}")) as store, closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            store.swap({}, {"key": b"1"})
        assert store.read("") == {}
        other.rollback()
        assert store.swap({"key": None}, {"key": b"1"})


def test_another_programs_database_is_refused_and_left_as_it_is(path):
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE customers (name)")
    before = path.read_bytes()
    with pytest.raises(InvalidConfig, match="another program's database"):
        open_at(f"sqlite:{path}")
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_a_store_is_refused(path):
    path.write_text("some notes\n" * 100)
    for hopeless in (path, path.parent, path.parent / "missing" / "store.db"):
        with pytest.raises(InvalidConfig, match="Cannot use the store"):
            open_at(f"sqlite:{hopeless}")


def test_an_unknown_format_version_is_refused_by_name(path):
    open_at(f"sqlite:{path}").close()
    with closing(sqlite3.connect(path)) as other:
        other.execute("PRAGMA user_version = 7")
    with pytest.raises(UnsupportedVersion, match="version 7"):
        open_at(f"sqlite:{path}")
