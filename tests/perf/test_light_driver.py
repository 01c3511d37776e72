import pytest
from msgspec.structs import replace

from perf.plan import Step
from perf.results import Measurement
from perf.scenarios import CELLS
from perf.session import Session


def outcome_of(name, folder, **config):
    cell = replace(CELLS[name], allowance_bytes=10**7)
    load = replace(cell.load, duration_seconds=0.05, config=config)
    with Session(folder, print, print) as session:
        return session.run(Step(replace(cell, load=load, waiting=2), 1), 0).outcome


@pytest.mark.parametrize("name", ["listener-16k-mq", "router-mq"])
def test_its_count_agrees_with_the_end_offset(name, tmp_path):
    outcome = outcome_of(name, tmp_path)
    assert isinstance(outcome, Measurement), outcome
    assert outcome.messages >= 2 * CELLS[name].batch_records
    assert outcome.thread_microseconds("shard") > 0


@pytest.mark.parametrize("name", ["listener-16k-mq", "router-16k-mq"])
def test_a_refusal_fails_the_run(name, tmp_path):
    assert "Bad message" in outcome_of(name, tmp_path, **{"max.message.bytes": "500"})
