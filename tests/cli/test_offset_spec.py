import time
from datetime import UTC, datetime, timedelta

import pytest

from mq.cli import offset_spec
from mq.cli.offset_spec import END, BeforeEnd, Earliest, parse_offset_spec

NINE = datetime(2026, 1, 31, 9, tzinfo=UTC)


@pytest.fixture(autouse=True)
def central_european_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("start", Earliest()),
        (" Earliest ", Earliest()),
        ("END", END),
        ("17", 17),
        ("-5", BeforeEnd(5)),
        ("@2026-01-31T09:00Z", NINE),
        ("@2026-01-31t10:00", NINE),
        ("@2026/1/31 9:00 utc", NINE),
        ("@2026-01-31 04:00:00.000 -05:00", NINE),
        ("@2026-01-31", NINE - timedelta(hours=10)),
        ("@1769850000000", NINE),
        ("@1950-01-01", datetime.fromtimestamp(0, UTC)),
    ],
)
def test_a_place_is_read_as_people_write_it(text, place):
    assert parse_offset_spec(text) == place


@pytest.fixture
def at_noon(monkeypatch):
    class Noon(datetime):
        @staticmethod
        def now(zone):
            return NINE + timedelta(hours=2)

    monkeypatch.setattr(offset_spec, "datetime", Noon)


@pytest.mark.usefixtures("at_noon")
@pytest.mark.parametrize(
    ("text", "hours_ago"),
    [
        ("@now", 0),
        ("@-1.5H", 1.5),
        ("@-1h30m", 1.5),
        ("@90 minutes ago", 1.5),
        ("@-1w", 168),
        ("@10:00", 2),
        ("@9:30:00Z", 1.5),
        ("@Today", 12),
        ("@today 13:00", -1),
        ("@yesterday", 36),
        ("@yesterday 23:00", 13),
    ],
)
def test_a_time_may_count_from_now_or_from_today(text, hours_ago):
    assert parse_offset_spec(text) == NINE + timedelta(hours=2 - hours_ago)


@pytest.mark.usefixtures("at_noon")
def test_a_time_of_day_that_has_not_come_needs_its_day():
    with pytest.raises(ValueError, match="'@yesterday 23:00' or '@today 23:00'"):
        parse_offset_spec("@23:00")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("2026-01-31", "@2026-01-31T09:00"),
        ("@01/02/2026", "year first"),
        ("@1.2.26 09:00", "year first"),
        ("@20260131", "could be a date"),
        ("@1769850000", "seconds or milliseconds"),
        ("@-5", "no unit"),
        ("@2026-02-30", "no time"),
        ("@2026-10-25T02:30", "clocks change"),
        ("@2026-03-29T02:30", "clocks change"),
        ("@-99999999999d", "too far"),
        ("@-6M", "minutes or months"),
        ("@-1,5", "not a duration"),
        ("@25:00", "no time"),
        ("@soon", "not a time"),
    ],
)
def test_an_unclear_place_is_refused_with_the_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_offset_spec(text)
