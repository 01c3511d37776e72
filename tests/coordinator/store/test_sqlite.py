import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.contract import StoreDamaged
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


def fill(path):
    entries = {f"key-{number}": bytes([number]) * 500 for number in range(50)}
    with closing(open_at(f"sqlite:{path}")) as store:
        assert store.swap({}, entries)
    return entries


def test_damage_anywhere_in_the_file_is_never_taken_for_an_outage(path):
    fill(path)
    sound, seeded, named = path.read_bytes(), random.Random(1), 0
    schema_at = sound.index(b"CREATE TABLE")
    places = [*range(120), *range(schema_at - 30, schema_at + 70), *range(4096, len(sound), 4096)]
    for number, place in enumerate(places):
        damaged = bytearray(sound)
        damaged[place] ^= seeded.randrange(1, 256)
        (copy := path.with_name(f"{number}.db")).write_bytes(damaged)
        try:
            with closing(open_at(f"sqlite:{copy}")) as store:
                assert len(store.read("")) == 50
        except (StoreDamaged, InvalidConfig, UnsupportedVersion):
            named += 1
        copy.unlink()
    assert named > 50


def test_the_files_are_private_under_any_umask_and_however_they_were_copied(path):
    def modes():
        with closing(open_at(f"sqlite:{path}")) as store:
            assert store.swap({}, {"key": b"1"})
            return [file.stat().st_mode & 0o777 for file in path.parent.iterdir()]

    before = os.umask(0)
    try:
        assert modes() == [0o600] * 4
        path.chmod(0o644)
        assert modes() == [0o600] * 4
    finally:
        os.umask(before)
