"""Keeps a run's data on the disk within an allowance, with as little retention as can be.

mq rolls a segment at an eighth of `retention.bytes`. A few GB of that over many partitions would
have each roll and delete every other second, which no real topic does.
"""

from msgspec.structs import replace

from mq.bench import Settings, Workload
from mq.protocol.settings import TopicConfig

LEAD_IN_SECONDS = 2.0
_SEGMENT_BYTES = TopicConfig().segment_bytes
_RETAINED_SHARE = 0.8
"""A log may be a quarter larger than its retention."""

_OPEN_SEGMENTS_SHARE = 0.6


def for_bench(load: Settings, allowance_bytes: int) -> Settings:
    """A flat-out run ends at its allowance. One at a fixed rate gets a lead-in, and has retention
    only if it would not fit without."""
    copy_bytes = allowance_bytes // (load.replicas or 1)
    retained = int(copy_bytes * _RETAINED_SHARE)
    if load.workload is Workload.CONSUME:
        return load
    if load.rate is None:
        return _with_limits(replace(load, most_bytes=retained), _SEGMENT_BYTES, -1)
    lead_in = min(LEAD_IN_SECONDS, load.duration_seconds)
    seconds = lead_in + load.duration_seconds
    fits = load.rate * seconds * load.size_bytes <= copy_bytes
    load = replace(load, duration_seconds=seconds, untimed_seconds=lead_in)
    return _with_limits(load, _SEGMENT_BYTES, -1 if fits else retained // load.partitions)


def for_driver(load: Settings, allowance_bytes: int) -> Settings:
    """A driver may warm up for long, so it needs retention, but a measured run seldom meets it."""
    if load.workload is Workload.CONSUME:
        return load
    share = allowance_bytes / load.partitions
    segment_bytes = min(int(share * _OPEN_SEGMENTS_SHARE), _SEGMENT_BYTES)
    return _with_limits(load, segment_bytes, int(share * _RETAINED_SHARE) - segment_bytes)


def _with_limits(load: Settings, segment_bytes: int, retention_bytes: int) -> Settings:
    limits = {"segment.bytes": str(segment_bytes), "retention.bytes": str(retention_bytes)}
    return replace(load, config=load.config | limits)
