from collections import Counter

import pytest

from tests.chaos.apart import run_apart
from tests.chaos.faults import FAULTS
from tests.chaos.run import schedule
from tests.faults.load import PATIENCE_SECONDS


# Longer than the run's own patience, so that a run which is stuck gets to say where.
@pytest.mark.timeout(4 * PATIENCE_SECONDS)
def test_a_short_run_heals_after_each_fault_and_has_no_anomaly():
    faults = ["power-cut-everywhere", "cut-one-way", "flip-bit", "fill-disk"]
    flags = ["--seed=1", "--patient", "--only", ",".join(faults)]
    output = run_apart("-m", "tests.chaos", len(faults), *flags)
    assert all(f"\n{fault} " in output for fault in faults)
    assert output.endswith("No anomaly.\n")


def test_a_seed_fixes_the_schedule_and_every_kind_comes_equally_often():
    count = 3 * len(FAULTS)
    assert schedule(1, FAULTS, count) == schedule(1, FAULTS, count) != schedule(2, FAULTS, count)
    assert Counter(schedule(1, FAULTS, count)) == dict.fromkeys(FAULTS, 3)
