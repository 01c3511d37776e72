from contextlib import closing

from mq.ring import RingReader, RingWriter, create_ring
from mq.ring.memory import RingMemory


def test_the_fill_is_what_the_reader_has_yet_to_release():
    with closing(create_ring(1024)) as files:
        writer, reader, ring = RingWriter(files), RingReader(files, 1024), RingMemory(files.memory)
    for _ in range(3):
        fills = []
        for _ in range(2):
            writer.send(bytes(248))
            fills.append(ring.fill())
        while reader.peek() is not None:
            reader.release()
            fills.append(ring.fill())
        assert fills == [0.25, 0.5, 0.25, 0]
