import lz4.frame
import pytest

from mq import Record
from mq.bench import Settings, Values
from mq.bench.messages import Messages
from mq.bench.verification import Checker

SETTINGS = Settings(size_bytes=500_000, keys=3)
"""The pool has four values, so ten messages go round it more than twice."""


def sent(count, settings=SETTINGS):
    messages = Messages(settings, 0)
    return [(next(messages.keys, None), bytes(messages.take(1)[0])) for _ in range(count)]


def problems(stored, start=0, end=None):
    checker = Checker(SETTINGS, [10], [range(start, len(stored) if end is None else end)])
    kept = list(enumerate(stored))[start:]
    checker.add([Record(offset=offset, key=key, value=value) for offset, (key, value) in kept])
    return checker.finish().problems


def test_an_intact_log_passes_whatever_retention_took():
    assert problems(sent(10)) == problems(sent(10), start=7) == ()


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda log: log[:4] + log[5:], "10 messages were acknowledged, but the log has 9"),
        (lambda log: [*log[:5], log[4], *log[6:]], "repeats message 4"),
        (lambda log: log[4:8] + log[:4] + log[8:], "is message 0, after message 7"),
        (lambda log: [*log[:9], (log[9][0], log[9][1][:-2] + b"??")], "another value"),
        (lambda log: [*log[:9], (b"other", log[9][1])], "another key"),
        (lambda log: [*log[:9], (log[9][0], None)], "not of the size"),
        (lambda log: [*log[:9], sent(11)[10]], "never sent"),
    ],
)
def test_each_kind_of_harm_fails_the_check(harm, problem):
    assert problem in problems(harm(sent(10)))[0]


def test_records_that_the_log_counts_but_does_not_serve_fail_the_check():
    assert problems(sent(9), end=10) == ("the log keeps 10 messages, but 9 were read back",)


@pytest.mark.parametrize(("values", "shrinks"), [(Values.RANDOM, False), (Values.JSON, True)])
def test_only_json_like_values_compress(values, shrinks):
    batch = b"".join(value for _, value in sent(1000, Settings(values=values)))
    assert (len(lz4.frame.compress(batch)) < 0.99 * len(batch)) == shrinks
