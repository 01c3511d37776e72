"""How far a log is compacted, when the next pass is due, and which tombstones may go.

Markers of transactions count as tombstones here.
"""

from msgspec import Struct, structs

from mq.log.clock import Now
from mq.protocol.settings import TopicConfig

_MAX_RUNS = 32


class TombstoneRange(Struct, frozen=True):
    """A run of offsets with tombstones in it, and when the records that they delete went."""

    first_offset: int
    end_offset: int
    cleaned_ms: int


class CleanerProgress(Struct, frozen=True):
    offset: int = 0
    """Below this, no record is aborted, and none has the key of a later one that is below it."""

    tombstones: tuple[TombstoneRange, ...] = ()
    """Every tombstone below `offset` is in one of these, which rise."""

    def after_pass(
        self, offset: int, first_tombstone: int | None, delete_horizon: int, now_ms: int
    ) -> "CleanerProgress":
        runs = [
            structs.replace(run, first_offset=max(run.first_offset, delete_horizon))
            for run in self.tombstones
            if run.end_offset > delete_horizon
        ]
        if first_tombstone is not None:
            runs.append(TombstoneRange(first_tombstone, offset, now_ms))
        if len(runs) > _MAX_RUNS:  # Joining two runs only delays the earlier one.
            at = min(range(2, len(runs)), key=lambda n: runs[n].cleaned_ms - runs[n - 2].cleaned_ms)
            joined = structs.replace(runs[at], first_offset=runs[at - 1].first_offset)
            runs[at - 1 : at + 1] = [joined]
        return CleanerProgress(max(offset, self.offset), tuple(runs))

    def below(self, offset: int) -> "CleanerProgress":
        """What holds for a log that is cut to this offset."""
        runs = tuple(
            structs.replace(run, end_offset=min(run.end_offset, offset))
            for run in self.tombstones
            if run.first_offset < offset
        )
        return CleanerProgress(min(self.offset, offset), runs)


def find_delete_horizon(
    cleaning: CleanerProgress, config: TopicConfig, cleaned_by_all: int, now: Now
) -> tuple[int, int | None]:
    """The offset below which tombstones may go, and when time alone will next move it."""
    aged_offset, next_ms = 0, None
    for run in cleaning.tombstones:
        if (due_ms := now.due_ms(run.cleaned_ms, config.delete_retention_ms)) > now.ms:
            next_ms = due_ms
            break
        aged_offset = run.end_offset
    return known_to_all(aged_offset, cleaned_by_all), next_ms


def known_to_all(aged_offset: int, cleaned_by_all: int) -> int:
    """Age is not enough (KIP-534): a replica that missed a tombstone would keep its key."""
    return min(aged_offset, cleaned_by_all)
