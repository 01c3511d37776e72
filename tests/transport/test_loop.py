"""The loop's timers and coroutines, on a clock that the test moves."""

import pytest

from mq.protocol.errors import TimedOut
from mq.transport.futures import gather, spawn
from mq.transport.loop import Loop


class SteppedLoop(Loop):
    def __init__(self):
        self.seconds = 0.0
        super().__init__(clock=lambda: self.seconds)

    def advance(self, seconds):
        self.seconds += seconds
        self.turn(0)


@pytest.fixture
def loop():
    return SteppedLoop()


def test_timers_run_when_due_unless_cancelled_and_only_some_repeat(loop):
    ran = []
    loop.after(2, lambda: ran.append("once"))
    loop.after(1, lambda: ran.append("cancelled")).cancel()
    repeating = loop.every(1, lambda: ran.append("again"))
    for seconds in 0.9, 0.2, 1.1:
        loop.advance(seconds)
    assert ran == ["again", "once", "again"]
    repeating.cancel()
    loop.advance(10)
    assert len(ran) == 3


def test_after_a_pause_what_is_ready_runs_first_and_no_repeat_is_made_up_for(loop):
    ran = []
    loop.every(1, lambda: ran.append("timer"))
    loop.soon(lambda: ran.append("ready"))
    loop.advance(60)
    loop.advance(0.5)
    assert ran == ["ready", "timer"]


def test_what_is_left_for_the_end_of_a_turn_runs_once_and_before_any_sleep(loop):
    ran = []

    def write():
        ran.append("write")
        loop.at_end(lambda: ran.append("bell"))

    loop.soon(lambda: (loop.at_end(write), loop.at_end(write)))
    loop.after(1, lambda: ran.append("timer"))
    loop.advance(2)
    assert ran == ["timer", "write", "bell"]
    loop.at_end(lambda: loop.soon(lambda: ran.append("between turns")))
    loop.turn(600)
    assert ran[3:] == ["between turns"]


def test_cancelled_timers_do_not_pile_up(loop):
    ran = []
    loop.after(1, lambda: ran.append("kept"))
    for _ in range(10_000):
        loop.after(600, print).cancel()
    assert len(loop._timers) < 2000
    loop.advance(2)
    assert ran == ["kept"]


def test_coroutines_sleep_side_by_side_and_each_gives_its_result_or_error(loop):
    late, results = TimedOut("late"), []

    async def wait(seconds):
        await loop.sleep(seconds)
        if seconds > 1:
            raise late
        return seconds

    async def main():
        results.extend(await gather([wait(2), wait(1)]))

    spawn(main())
    loop.advance(1.5)
    assert results == []
    loop.advance(1)
    assert results == [late, 1]
