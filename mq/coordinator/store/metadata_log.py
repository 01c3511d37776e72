"""The store's format, and the only code that writes it while a cluster runs.

    mq/head        JSON with a CRC: the lease, the revision, and which chunks count
    mq/head/pulse  changes while the lease's holder lives
    mq/log/<n>     chunks; those from `first` up to `end`, joined, are a run of entries

An entry is a u32 length and that much zlib-compressed JSON. The first is a snapshot.

Every write compares the whole head and replaces it with one that never stood before. So a deposed
coordinator cannot write, a write that timed out cannot land after a later one, and every write
renews the lease. An entry may take many writes, and counts only once the last moves `end`.

With nothing to write, the pulse renews the lease. It does not fail a takeover that has begun, so it
counts only if it lands before any standby can have found the lease lapsed.
"""

import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mq.coordinator.cluster.state import ClusterState, MetadataEntry
from mq.coordinator.effects import Script, StoreRead, StoreSwap, Turn
from mq.coordinator.store import MAX_WRITE_BYTES, MAX_WRITES, StoreUnavailable
from mq.coordinator.store.contract import HEAD_KEY, PULSE_KEY, Values
from mq.protocol import checked_json

FORMAT = 2
PREFIX = "mq/"
CHUNK_BYTES = MAX_WRITE_BYTES - (64 << 10)
RETRY_INTERVAL = 0.1
LEASE_SECONDS = 1.5
_PULSE_SECONDS = LEASE_SECONDS - 0.2

ENTRY_WEIGHT = 50
BACKLOG_ALLOWANCE = 20_000
"""A new snapshot is due once the entries after the last outweigh it by this much. An entry weighs
its partitions and `ENTRY_WEIGHT`, so a takeover reads at most about twice the state."""

_LENGTH = struct.Struct("<I")


class LeaseHolder(Struct, frozen=True):
    node_id: int
    folder_id: str
    address: str
    key: str | None = None
    """The public half of its cluster key."""


class MovedTo(Struct, frozen=True):
    transfer_id: str
    to: str


class Head(Struct, frozen=True):
    format: int
    cluster_id: str
    holder: LeaseHolder
    epoch: int
    released: bool = False
    writes: int = 0
    revision: int = 0
    oldest: int = 0
    """The chunks from here up to `first` are obsolete, and not yet deleted."""

    first: int = 0
    end: int = 0
    transfer_id: str | None = None
    """Drawn by the migration or rebuild that filled this store."""

    arriving: bool = False
    """That has not finished, so no node may use the store yet."""

    moved: MovedTo | None = None
    """The cluster has gone to another store, so no node may use this one any more."""


class _Versioned(Struct):
    format: int


class UnusableStore(Exception):
    """The store must not be written. The text says why, and what to do."""


class Deposed(Exception):
    """Somebody else has written the head."""


def decode_head(values: Mapping[str, bytes]) -> Head | None:
    """`None` for an empty store."""
    if values.keys() <= {PULSE_KEY}:
        return None
    try:
        version = checked_json.decode(values[HEAD_KEY], _Versioned, needs_crc=False).format
        if not 1 <= version <= FORMAT:
            raise UnusableStore(
                f"is in format version {version}, and this release reads 1 to {FORMAT}. "
                "Run the release that wrote it, or a later one."
            )
        return checked_json.decode(values[HEAD_KEY], Head, needs_crc=version > 1)
    except (KeyError, ValueError) as error:
        raise _damaged(error) from None


def encode_entry(entry: MetadataEntry) -> list[bytes]:
    """Its chunks."""
    blob = zlib.compress(msgspec.json.encode(entry), level=1)
    run = _LENGTH.pack(len(blob)) + blob
    return [run[start : start + CHUNK_BYTES] for start in range(0, len(run), CHUNK_BYTES)]


def decode_entries(head: Head, values: Mapping[str, bytes]) -> list[MetadataEntry]:
    entries, position = [], 0
    try:
        run = b"".join(values[chunk_key(number)] for number in range(head.first, head.end))
        while position < len(run):
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(run, position)[0]
            entries.append(
                msgspec.json.decode(zlib.decompress(run[start:position]), type=MetadataEntry)
            )
    except (KeyError, ValueError, struct.error, zlib.error) as error:
        raise _damaged(error) from None
    bases = [entry.change.base for entry in entries]
    revisions = [entry.change.revision for entry in entries]
    if [*bases, head.revision] != [None, *revisions]:
        raise _damaged(ValueError("its entries do not follow each other"))
    return entries


class MetadataLog:
    """One coordinator's writes. Each goes on until it is known to be stored, or is `Deposed`."""

    def __init__(
        self, turn: Turn, head: Head, stored: bytes | None, entries: list[MetadataEntry]
    ) -> None:
        """`head` names this coordinator. Its first write replaces `stored`, taking the lease."""
        self.head = head
        self.written_at = turn.now
        """When the last write that succeeded began."""

        self._turn = turn
        self._stored = stored
        self._pulses = 0
        self._backlog = sum(_weight(entry) for entry in entries[1:])

    def append(self, entry: MetadataEntry) -> Script[None]:
        parts = encode_entry(entry)
        is_snapshot = entry.change.base is None
        end = self.head.end + len(parts)
        for number, part in enumerate(parts, self.head.end):
            head, chunk = self.head, {chunk_key(number): part}
            if number + 1 == end:
                first = head.end if is_snapshot else head.first
                head = replace(head, revision=entry.change.revision, first=first, end=end)
            yield from self._write(head, chunk)
        self._backlog = 0 if is_snapshot else self._backlog + _weight(entry)

    def needs_snapshot(self, state: ClusterState) -> bool:
        return self._backlog > len(state.view.partitions) + BACKLOG_ALLOWANCE

    def renew(self) -> Script[None]:
        began, in_time = self._turn.now, self.written_at + _PULSE_SECONDS
        if began < in_time and self.head.oldest == self.head.first:
            self._pulses += 1
            pulse = {PULSE_KEY: b"%d %d" % (self.head.epoch, self._pulses)}
            with suppress(StoreUnavailable):
                if (yield StoreSwap({HEAD_KEY: self._stored}, pulse)) and self._turn.now < in_time:
                    self.written_at = began
                    return
        yield from self._write(self.head, {})

    def release(self) -> Script[None]:
        return self._write(replace(self.head, released=True), {})

    def _write(self, head: Head, chunks: Values) -> Script[None]:
        obsolete = range(head.oldest, head.first)[: MAX_WRITES - 2]
        head = replace(head, writes=head.writes + 1, oldest=head.oldest + len(obsolete))
        encoded = checked_json.encode(head)
        writes = {**dict.fromkeys(map(chunk_key, obsolete)), **chunks, HEAD_KEY: encoded}
        first_began = self._turn.now
        while True:
            began = self._turn.now
            try:
                # After a timeout the same write is made again: at most one of them can apply.
                if not (yield StoreSwap({HEAD_KEY: self._stored}, writes)):
                    found = yield StoreRead(HEAD_KEY)
                    if found.get(HEAD_KEY) != encoded:
                        raise Deposed
                    began = first_began  # Any attempt may be the one that standbys have seen.
                break
            except StoreUnavailable:
                yield from self._turn.sleep_until(self._turn.now + RETRY_INTERVAL)
        self.head, self._stored, self.written_at = head, encoded, began


def chunk_key(number: int) -> str:
    return f"{PREFIX}log/{number:016d}"


def _weight(entry: MetadataEntry) -> int:
    return ENTRY_WEIGHT + max(len(entry.change.partitions), len(entry.notes))


def _damaged(error: Exception) -> UnusableStore:
    detail = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)[:200]
    return UnusableStore(
        f"is damaged, or is not mq's: {detail}. Point --store at the cluster's own store, "
        "or make a new one with `mq store rebuild`."
    )
