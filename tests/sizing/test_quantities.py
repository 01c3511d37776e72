from fractions import Fraction

import pytest

from mq.sizing.quantities import (
    parse_duration,
    parse_message_size,
    parse_rate,
    parse_share,
    parse_size,
    parse_speed,
)


@pytest.mark.parametrize(
    ("parse", "meant", "spellings"),
    [
        (parse_rate, 10**6, "1M|1m|1000k|1e6|1,000,000|1.000.000|1 000 000|1_000_000|1M msg/s"),
        (parse_rate, 10**6, "1 million messages/sec|1000000 msgs|60M/min|86.4 billion/day"),
        (parse_message_size, 1000, "1KB|1kB|1 kb|1000|1000B|1000 bytes|0.001MB"),
        (parse_message_size, 1536, "1.5KiB|1,5 kib"),
        (parse_size, 20 * 10**12, "20TB| 20 tb |0.02PB|20\u00a0TB"),
        (parse_speed, 3_125_000_000, "25Gbit|25 gbit/s|25Gbps|25gbps|25Gb/s|25Gb|25GbE|3125MB/s"),
        (parse_speed, 1 << 30, "1GiB/s|1GiBps|1 gibyte/sec"),
        (parse_duration, 604_800, "7d|7D|7 days|1w|168h|10080min"),
        (parse_share, Fraction(3, 10), "30%|30|30 %"),
        (parse_share, 0, "0|0%"),
    ],
)
def test_a_quantity_means_the_same_however_it_is_typed(parse, meant, spellings):
    assert {text: parse(text) for text in spellings.split("|")} == dict.fromkeys(
        spellings.split("|"), meant
    )


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_rate, "1,000", "Write 1000 or 1$"),
        (parse_size, "1.500TB", r"Write 1500 or 1\.5$"),
        (parse_size, "7.681TB", r"Write 7681 or 7\.6810$"),
        (parse_size, "20T", "Write TB or TiB"),
        (parse_size, "20", "is not a size"),
        (parse_size, "20Gbit", "is not a size"),
        (parse_message_size, "1k", "Write KB or KiB"),
        (parse_speed, "25G", "Write Gbit or GB/s"),
        (parse_speed, "25GB", "bits or bytes"),
        (parse_speed, "25GBPS", "bits or bytes"),
        (parse_speed, "500mb/s", "Write Mbit or MB/s"),
        (parse_speed, "25", "is not a speed"),
        (parse_duration, "6M", "minutes or months"),
        (parse_duration, "7", "is not a duration"),
        (parse_share, "0.3", "fraction or percent"),
        (parse_share, "100%", "below 100%"),
        (parse_rate, "0", "is nothing"),
        (parse_rate, "-5", "is not a number"),
        (parse_rate, "1MB/s", "is not a number"),
        (parse_rate, "1e99", "beyond any cluster"),
        (parse_rate, "1e999", "beyond any cluster"),
        (parse_rate, "1,00,0", "is not a number"),
        (parse_rate, "9" * 41, "is not a number"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_what_to_write(parse, text, advice):
    with pytest.raises(ValueError, match=advice):
        parse(text)
