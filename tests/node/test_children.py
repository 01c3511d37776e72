import time

import pytest

from mq.node.children import QUIET_SECONDS, AwakeClock, Restarts
from mq.protocol.errors import Unavailable


def test_the_supervisors_own_pause_is_not_counted_as_a_childs_silence(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([100.0, 100.25, 160.25]).__next__)
    clock = AwakeClock()
    assert clock.now() == 0.25
    after_pause = clock.now()
    monkeypatch.undo()
    assert after_pause < QUIET_SECONDS


def delays(run_seconds):
    """The wait before each restart, when the runs last this long."""
    now, restarts, waits = 0.0, Restarts(0.0), []
    for seconds in run_seconds:
        now += seconds
        restarts.schedule("shard 0 died", now)
        waits.append(round(restarts.due - now, 2))
        now = restarts.due
        restarts.done(now)
    return waits


def test_restarts_slow_down_until_a_run_lasts():
    assert delays([1] * 7 + [60, 1]) == [0, 0.05, 0.15, 0.35, 0.75, 1, 1, 0, 0.05]


def test_only_short_runs_in_a_row_end_the_node():
    assert delays([60] * 100) == [0] * 100
    with pytest.raises(Unavailable, match="10 failures in a row: shard 0 died"):
        delays([1] * 10)
