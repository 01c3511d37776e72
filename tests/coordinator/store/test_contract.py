"""What the coordinator relies on, checked against both stores."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from mq.coordinator.store import MAX_WRITE_BYTES, MAX_WRITES, StoreUnavailable
from mq.coordinator.store.contract import MAX_EXPECTED_BYTES
from tests.coordinator.store.opening import open_at
from tests.waiting import eventually


@pytest.fixture(params=["sqlite", "etcd"])
def connect(request, tmp_path):
    """Opens a further connection to one store, which starts empty."""
    if request.param == "etcd":
        location = f"{request.getfixturevalue('etcd').url}/{uuid.uuid4().hex}"
    else:
        location = f"sqlite:{tmp_path}/store.db"
    with ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(closing(open_at(location)))


@pytest.fixture
def store(connect):
    return connect()


def put(store, values):
    items = list(values.items())
    for start in range(0, len(items), MAX_WRITES):
        assert store.swap({}, dict(items[start : start + MAX_WRITES]))


def test_a_read_gives_exactly_the_keys_with_the_prefix(store):
    values = {"a": b"1", "a/b": b"\0\xff", "a/é": b"", "a0": b"3", "A/b": b"4", "%_'": b"5"}
    assert store.read("") == {}
    put(store, values)
    assert store.read("") == values
    assert store.read("a/") == {"a/b": b"\0\xff", "a/é": b""}
    assert store.read("%") == {"%_'": b"5"}


@pytest.mark.parametrize("stored", [None, b"", b"x"])
@pytest.mark.parametrize("expected", [None, b"", b"x", b"xy"])
def test_a_swap_applies_only_if_the_value_is_as_expected(store, stored, expected):
    put(store, {"guard": stored, "old": b"1"})
    applied = store.swap({"guard": expected, "old": b"1"}, {"key/new": b"2", "old": None})
    assert applied is (stored == expected)
    after = store.read("key/") | store.read("old")
    assert after == ({"key/new": b"2"} if applied else {"old": b"1"})


def test_a_deleted_key_is_absent_again(store):
    put(store, {"key": b"1"})
    put(store, {"key": None})
    assert store.swap({"key": None}, {})
    assert not store.swap({"key": b"1"}, {})


def test_the_largest_swap_is_taken_and_a_larger_one_is_a_bug(store):
    def filling(stem, size):
        keys = [f"{stem}{number:03}" for number in range(MAX_WRITES)]
        return dict.fromkeys(keys, bytes(size // MAX_WRITES - 4))

    expected, writes = filling("e", MAX_EXPECTED_BYTES), filling("w", MAX_WRITE_BYTES)
    put(store, expected)
    assert store.swap(expected, writes)
    assert store.read("w") == writes
    for too_much in (writes | {"one more": b""}, {"key": bytes(MAX_WRITE_BYTES)}):
        with pytest.raises(AssertionError):
            store.swap({}, too_much)


def test_a_read_of_many_pages_shows_one_moment(connect):
    reader, writer = connect(), connect()
    put(writer, {f"{number:05}": b"0" for number in range(4500)})

    def rewrite_both_ends():
        for count in range(1, 60):
            put(writer, dict.fromkeys(["00000", "04499"], b"%d" % count))

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(rewrite_both_ends)
        views = [reader.read("")]
        while not writing.done():
            views.append(reader.read(""))
        writing.result()
    assert all(len(view) == 4500 and view["00000"] == view["04499"] for view in views)


def test_of_rivals_that_expect_one_value_exactly_one_wins(connect):
    def claim_what_it_can(name, store):
        def attempt(key):
            return [store.swap({key: None}, {key: name})]

        keys = [f"{number}" for number in range(40)]
        return {
            key: name
            for key in keys
            if eventually(lambda key=key: attempt(key), ignoring=StoreUnavailable)[0]
        }

    with ThreadPoolExecutor(3) as pool:
        claims = list(pool.map(claim_what_it_can, [b"a", b"b", b"c"], [connect() for _ in "abc"]))
    stored = connect().read("")
    assert len(stored) == 40
    assert all(stored[key] == name for claimed in claims for key, name in claimed.items())
