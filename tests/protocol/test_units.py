"""Settings, options, times and `mq plan` have one reading of a duration and of a size."""

import pytest

from mq.cli.options import parse_seconds
from mq.node.config import SETTINGS
from mq.protocol.settings import TopicConfig
from mq.sizing.quantities import parse_duration, parse_size

MILLISECONDS = [
    lambda text: TopicConfig().altered({"retention.ms": text}).retention_ms,
    lambda text: parse_seconds(text) * 1000,
    lambda text: parse_duration(text) * 1000,
]
BYTES = [
    lambda text: TopicConfig().altered({"retention.bytes": text}).retention_bytes,
    SETTINGS["disk_reserve"].parse,
    parse_size,
]


@pytest.mark.parametrize(
    ("readers", "meant", "spellings"),
    [
        (MILLISECONDS, 604_800_000, "7d|7 days|1w|1 Week|168H|6d 24h|6048e5ms"),
        (MILLISECONDS, 5_400_000, "90m|90min|1h30m|1H30M|1 hour, 30 minutes|1.5h|1,5 h"),
        (MILLISECONDS, 90_000, "1 minute 30 seconds|1m30s|90_000MS"),
        (MILLISECONDS, 180 * 86_400_000, "6mo|6 months"),
        (BYTES, 1 << 30, "1Gi|1GiB|1 gib|1024Mi|1,073,741,824 bytes"),
        (BYTES, 1_500_000_000, "1.5GB|1,5 gb|1500MB"),
    ],
)
def test_what_is_clear_means_the_same_everywhere(readers, meant, spellings):
    for text in spellings.split("|"):
        assert [read(text) for read in readers] == [meant] * len(readers), text


@pytest.mark.parametrize(
    ("readers", "text", "advice"),
    [
        (MILLISECONDS, "6M", "minutes or months"),
        (MILLISECONDS, "1Y6M", "minutes or months"),
        (MILLISECONDS, "1.000s", "Write 1000 or 1"),
        (MILLISECONDS, "1h30", "not a duration"),
        (MILLISECONDS, "30m1h", "not a duration"),
        (MILLISECONDS, "1h" * 1000, "not a duration"),
        (MILLISECONDS[:2], "0.5ms", "count as 0"),
        (BYTES, "1G", "Write GB or GiB"),
        (BYTES, "1Gbit", "not a size"),
    ],
)
def test_what_is_ambiguous_is_named_everywhere(readers, text, advice):
    for read in readers:
        with pytest.raises(ValueError, match=advice):
            read(text)
