"""Moving a cluster between stores in memory, with real coordinators as the judges."""

import itertools
from random import Random

import pytest

from mq.coordinator.core import Coordinator, Role
from mq.coordinator.effects import StoreRead, StoreSwap
from mq.coordinator.offline.transfer import migrate
from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.metadata_log import LeaseHolder
from mq.process.supervision import Fatal
from mq.protocol.errors import Error
from tests.coordinator.rig import MemoryStore


class Store(MemoryStore):
    def __init__(self, name, fuse=None):
        """`fuse` says of each swap whether its answer is lost."""
        super().__init__()
        self.name, self.fuse = name, fuse

    def swap(self, expected, writes):
        applied = super().swap(expected, writes)
        if self.fuse and self.fuse():
            raise StoreUnavailable("The answer is lost.")
        return applied


def run_coordinator(store, seed=0):
    """Let one take over. Returns its refusal, if it gives one."""
    coordinator = Coordinator(
        LeaseHolder(1, "folder", "a:1"),
        cluster_id=None,
        highest_revision=0,
        store_name=store.name,
        random=Random(seed),
        wall_clock_ms=lambda: 0,
    )
    effects = coordinator.tick(0.0)
    for effect in effects:
        if isinstance(effect, Fatal):
            return effect.reason
        if isinstance(effect, StoreRead | StoreSwap):
            effects += coordinator.store_answered(store.answer(effect), 0.0)
    assert coordinator.role is Role.ACTIVE
    return None


def in_use(name, seed=0):
    store = Store(name)
    for _ in range(3):
        run_coordinator(store, seed)
    return store


def move(source, target, sleep=lambda seconds: None, dry_run=False):
    return migrate(source, target, dry_run=dry_run, sleep=sleep)


def would_serve(store):
    scratch = Store("scratch")
    scratch.values = dict(store.values)
    return bool(store.values) and run_coordinator(scratch) is None


def test_the_old_store_is_refused_with_the_name_of_the_new_one():
    old, new = in_use("old"), Store("new")
    assert move(old, new).state.view.revision == 3
    assert run_coordinator(old) == "The store old has moved. Point --store at new."
    assert run_coordinator(new) is None
    assert move(old, new).was_done


def test_two_stores_never_serve_at_once_and_a_second_run_finishes_the_first():
    for last in itertools.count():
        old, new = in_use("old"), Store("new")
        count = itertools.count()
        old.fuse = new.fuse = lambda count=count, last=last: next(count) == last
        try:
            move(old, new)
            break
        except StoreUnavailable:
            old.fuse = new.fuse = None
        assert not (would_serve(old) and would_serve(new))
        revision = 3 + (run_coordinator(old) is None)  # The nodes may have run meanwhile.
        assert move(old, new).state.view.revision == revision
        assert (would_serve(old), would_serve(new)) == (False, True)
    assert last == 6


def test_a_running_coordinator_is_refused_before_anything_is_written():
    old, new = in_use("old"), Store("new")
    with pytest.raises(Error, match="A coordinator is running on old"):
        move(old, new, sleep=lambda seconds: run_coordinator(old))
    assert not new.values


def test_a_coordinator_that_starts_during_the_copy_keeps_its_store():
    old = in_use("old")
    new = Store("new", fuse=lambda: run_coordinator(old))
    with pytest.raises(Error, match="A coordinator is running on old"):
        move(old, new)
    assert (would_serve(old), would_serve(new)) == (True, False)


def test_a_copy_that_differs_retires_nothing():
    old = in_use("old")
    new = Store("new", fuse=lambda: new.values.update({"mq/log/0000000000000000": b"rot"}))
    with pytest.raises(Error, match="does not return what was written"):
        move(old, new)
    assert (would_serve(old), would_serve(new)) == (True, False)


@pytest.mark.parametrize(("seed", "reason"), [(1, "another cluster"), (0, "this cluster already")])
def test_a_store_in_use_is_never_written_over(seed, reason):
    old, taken = in_use("old"), in_use("taken", seed)
    before = dict(old.values), dict(taken.values)
    with pytest.raises(Error, match=reason):
        move(old, taken)
    assert (old.values, taken.values) == before


def test_a_retired_store_cannot_move_again_but_can_be_moved_back_to():
    old, new = in_use("old"), Store("new")
    move(old, new)
    run_coordinator(new)
    with pytest.raises(Error, match="has moved to new already"):
        move(old, Store("third"))
    assert move(new, old).state.view.revision == 4
    assert (would_serve(old), would_serve(new)) == (True, False)


def test_a_dry_run_writes_nothing():
    old, new = in_use("old"), Store("new")
    move(old, new, dry_run=True)
    assert would_serve(old)
    assert not new.values
