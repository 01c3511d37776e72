"""Keeps a replay into a compacted topic from putting an old value over a newer one."""

from typing import Literal

from mq import Admin, Consumer, Receipt, Record


class KeyOverwritten(Exception):
    """Somebody wrote a key between the look at it and the copy. Abort, and look again."""


class LatestByKey:
    """Knows which dead letters of one partition still hold the latest record of their key.

    A copy that is not committed yet already has its offset. Whatever comes after that replaces
    it, so only the records before it need checking for the replay to be a compare-and-swap.
    """

    def __init__(
        self, admin: Admin, servers: str | None, timeout: float, topic: str, partition: int
    ) -> None:
        self._admin, self._servers, self._timeout = admin, servers, timeout
        self._topic, self._partition = topic, partition
        self._by_key: dict[bytes | None, tuple[int, int] | None] = {}
        """By a letter's key, the offset and the timestamp of its latest committed record."""

        self._position: int | None = None

    def watch(self, record: Record) -> None:
        """Call for every letter before the first `catch_up`."""
        self._by_key[record.key] = None
        if self._position is None or record.offset < self._position:
            self._position = record.offset

    def catch_up(self) -> None:
        with self._reader("read_committed", "end") as reader:
            for record in reader:
                if record.key is not None and record.key in self._by_key:
                    self._by_key[record.key] = record.offset, record.timestamp
            self._position = reader.position(self._topic, self._partition)

    def is_latest(self, record: Record) -> bool:
        """A record that compaction has removed is not, though its tombstone may be gone too."""
        return self._by_key.get(record.key) == (record.offset, record.timestamp)

    def check(self, copies: list[tuple[bytes | None, Receipt]]) -> None:
        """Raises `KeyOverwritten`. The copies' transaction is still open."""
        offsets = {key: receipt.offset or 0 for key, receipt in reversed(copies)}
        with self._reader("read_uncommitted", max(offsets.values())) as reader:
            if any(record.offset < offsets.get(record.key, 0) for record in reader):
                raise KeyOverwritten

    def _reader(
        self, isolation: Literal["read_committed", "read_uncommitted"], until: Literal["end"] | int
    ) -> Consumer:
        found = self._admin.describe_topic(self._topic).partitions[self._partition]
        return Consumer(
            self._servers,
            self._topic,
            partitions=[self._partition],
            start=max(self._position or 0, found.start_offset or 0),
            until=until,
            isolation=isolation,
            timeout=self._timeout,
        )
