"""The simulator excuses what retention took, so it must notice when that is too early."""

from mq.log.append_times import AppendTimeIndex
from tests.simulation.runs import run_seed
from tests.simulation.world import World


def test_a_record_that_expires_early_is_a_violation(monkeypatch):
    seed = next(
        seed
        for seed in range(1, 200)
        if World(seed, "replication", None).shape.retention == ("retention.ms", "1500")
    )
    assert run_seed(seed, "replication").failure is None
    stored_by = AppendTimeIndex.stored_by
    monkeypatch.setattr(
        AppendTimeIndex, "stored_by", lambda timeline, ms: stored_by(timeline, ms + 1000)
    )
    assert "expire after" in run_seed(seed, "replication").failure
