"""Runs one seed, and says how to replay it if it fails."""

import gc
import logging
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from mq.coordinator.internal_topics import creation
from tests.simulation.events import Violation
from tests.simulation.world import World


@dataclass(frozen=True)
class Result:
    seed: int
    mix_name: str
    failure: str | None
    coverage: Counter
    cpu_seconds: float


class _ToTrace(logging.Handler):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def emit(self, record):
        self._clock.note("log", "%s", record.getMessage())


@contextmanager
def contained(world):
    """For one run: trace mq's log, size the internal topics, and collect no garbage."""
    logger, handler = logging.getLogger("mq"), _ToTrace(world.clock)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO if world.clock.trace else logging.CRITICAL)
    logger.propagate = False
    logger.addHandler(handler)
    gc.disable()
    try:
        with patch.object(creation, "CONFIG", world.shape.internal_config()):
            yield world
    finally:
        gc.enable()
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def run_seed(seed, mix_name, trace=None):
    began = time.process_time()
    failure = None
    with contained(World(seed, mix_name, trace)) as world:
        try:
            world.run()
        except Exception as error:
            cause = error if isinstance(error, Violation) else traceback.format_exc()
            failure = (
                f"Seed {seed} fails at {world.clock.now:.4f} s: {cause}\n"
                f"Replay it with: scripts/simulate {seed} --mix {mix_name} --trace"
            )
    return Result(seed, mix_name, failure, world.coverage, time.process_time() - began)
