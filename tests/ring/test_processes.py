"""A pair of rings between two real processes."""

import random
import subprocess
import sys
from collections import deque

import pytest

from mq.ring import RingReader, RingWriter, create_ring
from tests.ring import echo


@pytest.mark.parametrize(
    ("capacity", "max_size", "window", "count"),
    [
        (4096, 16, 1, 10_000),
        (256, 150, 8, 10_000),
        (4096, 20_000, 4, 500),
        (1 << 16, 900, 200, 10_000),
    ],
    ids=["ping-pong", "always full", "spanning", "streaming"],
)
def test_every_message_comes_back_in_order(capacity, max_size, window, count):
    out, back = create_ring(capacity), create_ring(capacity)
    fds = out.fds + back.fds
    child = subprocess.Popen([sys.executable, echo.__file__, *map(str, fds)], pass_fds=fds)
    try:
        writer, reader = RingWriter(out), RingReader(back, echo.MAX_MESSAGE_BYTES)
        rng = random.Random(capacity)
        in_flight = deque()
        for _ in range(count):
            message = rng.randbytes(rng.randrange(max_size))
            in_flight.append(message)
            if rng.random() < 0.5 and (slot := writer.reserve(len(message))) is not None:
                slot[:] = message
                writer.commit(len(message))
            else:
                writer.send(message)
            if len(in_flight) == window:
                assert echo.receive(reader, writer) == in_flight.popleft()
        for message in in_flight:
            assert echo.receive(reader, writer) == message
        writer.send(echo.STOP)
        assert child.wait(60) == 0
    finally:
        child.kill()
        child.wait()
        out.close()
        back.close()
