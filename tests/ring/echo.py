"""A process that sends back what it reads, and the blocking loop that both processes use."""

import select
import sys

from mq.ring import RingFiles, RingReader, RingWriter

MAX_MESSAGE_BYTES = 1 << 20
STOP = b"stop"


def receive(reader, writer):
    """Blocks on the doorbells alone, so that a lost wake-up is a failure and not a delay."""
    while (view := reader.peek()) is None:
        if reader.sleep():
            rung, _, _ = select.select([reader, writer], [], [], 60)
            assert rung, "a wake-up was lost"
            reader.wake()
            if writer in rung:
                writer.flush()
    message = bytes(view)
    reader.release()
    return message


if __name__ == "__main__":
    fds = [int(fd) for fd in sys.argv[1:]]
    reader, writer = (
        RingReader(RingFiles(*fds[:3]), MAX_MESSAGE_BYTES),
        RingWriter(RingFiles(*fds[3:])),
    )
    while (message := receive(reader, writer)) != STOP:
        writer.send(message)
