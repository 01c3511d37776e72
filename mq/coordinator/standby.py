"""Watches the lease, checks that the store is this cluster's, and takes over when it may."""

from collections.abc import Mapping
from dataclasses import dataclass
from logging import WARNING
from random import Random

from msgspec.structs import replace

from mq.coordinator.cluster import nodes
from mq.coordinator.cluster.state import ClusterState, MetadataEntry, TermStart
from mq.coordinator.effects import LogLine, Script, StoreRead, Turn
from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.contract import HEAD_KEY
from mq.coordinator.store.metadata_log import (
    FORMAT,
    LEASE_SECONDS,
    PREFIX,
    Head,
    LeaseHolder,
    MetadataLog,
    UnusableStore,
    decode_entries,
    decode_head,
)
from mq.process.supervision import ActiveCoordinator
from mq.protocol.metadata import MetadataDelta

POLL_INTERVAL = 0.25

_ADVICE = (
    "Point --store at the cluster's current store. `mq store migrate` moves one, and "
    "`mq store rebuild` replaces one that is lost. Nothing was written or deleted."
)


@dataclass(frozen=True)
class Takeover:
    metadata_log: MetadataLog
    state: ClusterState
    changes: list[MetadataDelta]
    """The latest, for nodes that are behind."""

    predecessor: LeaseHolder | None


class Standby:
    def __init__(
        self,
        turn: Turn,
        holder: LeaseHolder,
        cluster_id: str | None,
        highest_revision: int,
        term_id: int,
        random: Random,
    ) -> None:
        self._turn = turn
        self._holder = holder
        self._cluster_id = cluster_id
        self._highest_revision = highest_revision
        self._seen_at_start = highest_revision, term_id
        self._random = random
        self._announced_epoch = 0
        self._has_held_lease = False
        self._has_seen_own_key = False

    def wait_for_free_lease(self, not_before: float) -> Script[Mapping[str, bytes]]:
        """Returns all that the store holds, as of a moment when the lease was free."""
        turn = self._turn
        watched: Mapping[str, bytes] | None = None
        lapses_at = turn.now
        while True:
            began = turn.now
            next_poll = began + POLL_INTERVAL
            try:
                signs_of_life: Mapping[str, bytes] = yield StoreRead(HEAD_KEY)
                head = self._check(signs_of_life)
                if signs_of_life != watched:
                    if head and watched:
                        self._check_key(head.holder)
                    watched, lapses_at = signs_of_life, turn.now + LEASE_SECONDS
                if began >= not_before and (began >= lapses_at or self._is_free(head)):
                    values: Mapping[str, bytes] = yield StoreRead(PREFIX)
                    if self._check(values) == head and signs_of_life.items() <= values.items():
                        return values
                elif began < lapses_at:
                    next_poll = min(next_poll, lapses_at)
            except StoreUnavailable:
                watched = None  # The holder could not renew either, and gets a whole lease to.
            yield from turn.sleep_until(next_poll)

    def take_over(self, values: Mapping[str, bytes]) -> Script[Takeover]:
        """Raises `Deposed` if the store has changed since it held `values`."""
        found = decode_head(values)
        state = ClusterState()
        if found:
            entries = decode_entries(found, values)
            for entry in entries:
                state.apply(entry)
            if state.has_forked_from(*self._seen_at_start):
                raise UnusableStore(
                    "was rolled back and written again: this node has seen another revision "
                    f"{self._seen_at_start[0]}. {_ADVICE}"
                )
            head = replace(
                found, format=FORMAT, holder=self._holder, epoch=found.epoch + 1, released=False
            )
        else:
            entries = []
            head = Head(FORMAT, f"{self._random.getrandbits(64):016x}", self._holder, epoch=1)
        base = found.revision if found else None
        revision, term_id = head.revision + 1, self._random.getrandbits(53)
        change = MetadataDelta(
            head.cluster_id, base, revision, self._holder.node_id, head.epoch, term_id=term_id
        )
        claim = MetadataEntry(change, terms=(TermStart(revision, term_id),))
        metadata_log = MetadataLog(self._turn, head, values.get(HEAD_KEY), entries)
        yield from metadata_log.append(claim)
        state.apply(claim)
        self._has_held_lease = True
        if found and found.holder.key != self._holder.key:
            keys = (found.holder.key or "none", self._holder.key or "none")
            self._turn.emit(LogLine(WARNING, "The cluster key was {}, and is now {}".format(*keys)))
        self.remember(metadata_log.head)
        changes = [entry.change for entry in [*entries, claim][1:]]
        return Takeover(metadata_log, state, changes, found.holder if found else None)

    def remember(self, head: Head) -> None:
        """The store has held this, and must never be found behind it."""
        self._cluster_id = head.cluster_id
        self._highest_revision = head.revision
        self._has_seen_own_key |= head.holder.key == self._holder.key
        if head.epoch > self._announced_epoch:
            self._announced_epoch = head.epoch
            self._turn.emit(ActiveCoordinator(head.holder.address, head.epoch))

    def _check_key(self, active: LeaseHolder) -> None:
        """The newcomer gives way, so that one stray node cannot stop those that were running."""
        if not self._has_seen_own_key:
            theirs = f"the cluster key {active.key}" if active.key else "no cluster key"
            raise UnusableStore(
                f"is in use by node {active.node_id}, which has {theirs}, and this node has "
                f"{self._holder.key or 'none'}. Give every node the same key_file. To change the "
                "key, stop them all first."
            )

    def _is_free(self, head: Head | None) -> bool:
        if head and head.holder.key != self._holder.key:
            return False  # A whole lease shows whether nodes with that key still run.
        if head is None or head.released:
            return True
        # A data folder is locked, so an earlier process on it is gone. Should a copy of the folder
        # take the lease this way, taking it back the same way would never end.
        return head.holder.folder_id == self._holder.folder_id and not self._has_held_lease

    def _check(self, values: Mapping[str, bytes]) -> Head | None:
        head = decode_head(values)
        if head is None:
            if self._cluster_id is not None:
                raise UnusableStore(
                    f"is empty, but this data folder belongs to cluster {self._cluster_id}. "
                    + _ADVICE
                )
            return None
        if self._cluster_id not in (None, head.cluster_id):
            raise UnusableStore(
                f"belongs to another cluster, {head.cluster_id}, and this data folder to "
                f"{self._cluster_id}. Point --store at the folder's own cluster, "
                "or use an empty data folder."
            )
        if head.moved:
            raise UnusableStore(f"has moved. Point --store at {head.moved.to}.")
        if head.arriving:
            raise UnusableStore(
                "is not complete. Run `mq store migrate` or `mq store rebuild`, whichever was "
                "filling it, again."
            )
        if nodes.is_rolled_back(head.revision, self._highest_revision):
            raise UnusableStore(
                f"was rolled back: it is at revision {head.revision}, and this node has seen "
                f"{self._highest_revision}. {_ADVICE}"
            )
        self.remember(head)
        return head
