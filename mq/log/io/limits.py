"""What one shard's logs may use."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StorageLimits:
    hot_tail_bytes: int = 128 << 20
    """The newest bytes of all logs together, kept in the page cache for live readers. Those who
    lag can make it grow."""

    reserve_bytes: int = 256 << 20
    """The free space at which `Storage.full` turns true."""

    ballast_bytes: int = 0
    """Held in a file, for retention and deletion to use when not a byte is free."""

    max_open_files: int = 512
    """Segment files kept open between uses."""

    max_read_files: int = 8192
    """With this many reads under way, each holding a file, a reply takes in no further ones."""

    max_backlog_bytes: int = 64 << 20
    """The bytes waiting for write-behind at which `Storage.congested` turns true."""

    index_cache_bytes: int = 32 << 20
    """The indexes of full segments that stay in memory."""

    compaction_bytes: int = 64 << 20
    """The table of keys. A pass of compaction ends where it is full, and another follows."""

    tails_bytes: int = 64 << 20
    """The logs' tails together. Past this each new one is small, and past twice this a log has
    none, and writes each batch to its file."""

    journal_file_bytes: int = 128 << 20
    journal_file_ms: int = 10_000
    """The size and the age at which the journal goes on in another file. It has four at most."""

    sync_interval_ms: int = 3000
    """How long a change waits for its checkpoint."""

    busy_checkpoint_ms: int = 30_000
    """About how long it waits in a log that goes on being written to, and syncs each batch anyway.
    There a checkpoint only shortens recovery, and those of many logs would delay their writes."""
