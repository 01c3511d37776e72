"""Fills a store, and moves a cluster from one store to another.

At no step do two stores serve the cluster, and the same call finishes what an interruption left:

    1. The target gets a head marked `arriving`, which nodes refuse, and then the chunks.
    2. The copy is read back and compared.
    3. The source's head is marked `moved`, for good, if nobody has written it since it was read.
    4. The target's mark is taken off.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from mq.coordinator.cluster.state import ClusterState
from mq.coordinator.store import Store
from mq.coordinator.store.contract import HEAD_KEY, PULSE_KEY, Values
from mq.coordinator.store.metadata_log import (
    LEASE_SECONDS,
    PREFIX,
    Head,
    MovedTo,
    UnusableStore,
    chunk_key,
    decode_entries,
    decode_head,
)
from mq.protocol import checked_json
from mq.protocol.errors import Error

Chunks = Mapping[str, bytes]


class Migration(NamedTuple):
    state: ClusterState
    was_done: bool
    """An earlier run had finished it."""


def migrate(
    source: Store, target: Store, *, dry_run: bool, sleep: Callable[[float], None] = time.sleep
) -> Migration:
    values = source.read(PREFIX)
    with _blaming(source):
        if (head := decode_head(values)) is None:
            raise UnusableStore("is empty. Name the store that the nodes use with --from.")
        if head.arriving:
            raise UnusableStore("was never finished. Run the command that was filling it again.")
        state = _replayed(head, values)
    found = _head_of(target)
    is_its_copy = found and head.moved and found.transfer_id == head.moved.transfer_id
    if head.moved and not (found and is_its_copy and found.arriving):
        if found and is_its_copy and not found.moved:
            return Migration(state, was_done=True)
        raise Error(
            f"The store {source.name} has moved to {head.moved.to} already, so what it holds may "
            "be out of date. Use that one, or if it is lost, `mq store rebuild`."
        )
    check_vacant(target, head.cluster_id)
    if not (head.released or head.moved):
        sleep(LEASE_SECONDS)  # A coordinator that lives renews its lease several times in this.
        if not source.read(HEAD_KEY).items() <= values.items():
            raise _running(source)
    if not dry_run:
        chunks = {key: values[key] for key in map(chunk_key, range(head.first, head.end))}
        transfer_id = head.moved.transfer_id if head.moved else secrets.token_hex(8)
        staged = _stage(target, head, chunks, transfer_id)
        sealed = replace(head, moved=MovedTo(transfer_id, target.name), writes=head.writes + 1)
        if not source.swap({HEAD_KEY: values[HEAD_KEY]}, {HEAD_KEY: checked_json.encode(sealed)}):
            raise _running(source)
        _open(target, staged)
    return Migration(state, was_done=False)


def fill(target: Store, head: Head, chunks: Chunks) -> None:
    """Give a vacant store these contents. Nodes refuse it until all of them are there."""
    _open(target, _stage(target, head, chunks, secrets.token_hex(8)))


def check_vacant(target: Store, cluster_id: str) -> bytes | None:
    """A store may be written over if no node can be using it. Returns its head as stored."""
    values = target.read(HEAD_KEY)
    with _blaming(target):
        head = decode_head(values)
        if head and head.cluster_id != cluster_id:
            raise UnusableStore(
                f"holds another cluster, {head.cluster_id}. Choose an empty store: clusters "
                "share an etcd under different names, as in etcd://a:2379/NAME."
            )
        if head and not (head.arriving or head.moved):
            raise UnusableStore(
                f"holds this cluster already, at revision {head.revision}, and is never written "
                "over. Start the nodes on it, or choose an empty store."
            )
    return values.get(HEAD_KEY)


def _stage(target: Store, head: Head, chunks: Chunks, transfer_id: str) -> Head:
    staged = replace(
        head, transfer_id=transfer_id, arriving=True, moved=None, released=True, oldest=head.first
    )
    encoded = checked_json.encode(staged)
    _swap(target, check_vacant(target, head.cluster_id), {HEAD_KEY: encoded})
    wanted, present = {**chunks, HEAD_KEY: encoded}, target.read(PREFIX)
    for key in sorted(wanted.keys() | present.keys()):
        if wanted.get(key) != present.get(key):
            head_again = {} if key == PULSE_KEY else {HEAD_KEY: encoded}
            _swap(target, encoded, head_again | {key: wanted.get(key)})
    if target.read(PREFIX) != wanted:
        raise Error(
            f"The store {target.name} does not return what was written to it, so no node will "
            "use it. Check it, and run this again."
        )
    return staged


def _open(target: Store, staged: Head) -> None:
    ready = replace(staged, arriving=False, writes=staged.writes + 1)
    _swap(target, checked_json.encode(staged), {HEAD_KEY: checked_json.encode(ready)})


def _swap(target: Store, head: bytes | None, writes: Values) -> None:
    if not target.swap({HEAD_KEY: head}, writes):
        raise Error(f"Something else is writing to {target.name}. Stop it, and run this again.")


def read_state(store: Store) -> ClusterState:
    values = store.read(PREFIX)
    with _blaming(store):
        head = decode_head(values)
        return _replayed(head, values) if head else ClusterState()


def _replayed(head: Head, values: Chunks) -> ClusterState:
    state = ClusterState()
    for entry in decode_entries(head, values):
        state.apply(entry)
    return state


def _head_of(store: Store) -> Head | None:
    with _blaming(store):
        return decode_head(store.read(HEAD_KEY))


def _running(source: Store) -> Error:
    return Error(
        f"A coordinator is running on {source.name}. Stop every node, and run this again. "
        "The cluster still uses that store."
    )


@contextmanager
def _blaming(store: Store) -> Iterator[None]:
    try:
        yield
    except UnusableStore as error:
        raise Error(f"The store {store.name} {error}") from None
