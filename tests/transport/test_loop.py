"""The loop's timers and coroutines, on a clock that the test moves."""

import gc
import threading
import time

import pytest

from mq.protocol.errors import TimedOut
from mq.transport.cpu_alarm import CpuAlarm
from mq.transport.futures import gather, spawn
from mq.transport.loop import Loop
from mq.transport.turn_timer import turn_times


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


def spin():
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass


def collect():
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        gc.collect()


@pytest.mark.parametrize(
    ("cause", "stall"), [("work", spin), ("gc", collect), ("off_cpu", lambda: time.sleep(0.02))]
)
def test_a_long_turn_is_counted_under_its_cause(loop, cause, stall):
    before = turn_times()
    loop.soon(stall)
    loop.turn(0)
    loop.turn(0)
    after = turn_times()
    assert sum(after.durations.counts) == sum(before.durations.counts) + 1
    assert after.stall_seconds[cause] - before.stall_seconds[cause] > 0.01


def test_a_busy_thread_wakes_a_sleeping_loop_through_a_cpu_alarm(loop):
    sounded = []
    CpuAlarm(loop, lambda: sounded.append(True)).set(0.002)

    def work():
        while not sounded:
            spin()

    threading.Thread(target=work, daemon=True).start()
    loop.turn(60)
    assert sounded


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
