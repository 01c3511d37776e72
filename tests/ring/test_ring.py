"""Both ends of a ring in one process, where every interleaving of calls can be chosen."""

import mmap
import os
import random
import select
import struct
from collections import deque
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.protocol.errors import InvalidConfig, InvalidRequest, MessageTooLarge, UnsupportedVersion
from mq.ring import RingReader, RingWriter, create_ring

AT_TAIL, AT_RESTART, AT_HEAD, AT_DATA = 128, 136, 256, 4096

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@contextmanager
def ring_files(capacity):
    files = create_ring(capacity)
    try:
        yield files
    finally:
        files.close()


def open_ring(capacity=256, max_message_bytes=1 << 20):
    with ring_files(capacity) as files:
        return RingWriter(files), RingReader(files, max_message_bytes), mmap.mmap(files.memory, 0)


def is_rung(end):
    poll = select.poll()
    poll.register(end, select.POLLIN)
    return bool(poll.poll(0))


def receive(reader):
    if (view := reader.peek()) is None:
        return None
    message = bytes(view)
    reader.release()
    return message


def test_a_reservation_is_seen_only_once_committed_and_may_shrink():
    writer, reader, _ = open_ring()
    writer.reserve(100)[:5] = b"hello"
    assert reader.peek() is None
    writer.commit(5)
    assert reader.peek() == reader.peek() == b"hello"


def test_a_message_is_read_and_changed_in_place():
    writer, reader, memory = open_ring()
    writer.send(b"he", b"", bytearray(b"llo"))
    reader.peek()[0:1] = b"j"
    assert memory.find(b"jello") > 0


def test_reserve_declines_when_full_oversized_or_behind_a_backlog():
    writer, reader, _ = open_ring()
    assert writer.max_record_bytes == 120
    assert writer.reserve(121) is None
    writer.send(bytes(100))
    writer.send(bytes(100))
    assert writer.reserve(100) is None
    assert writer.reserve(1) is not None
    writer.abort()
    writer.send(bytes(100))
    assert writer.backlog_bytes == 100
    assert writer.reserve(1) is None
    receive(reader)
    writer.flush()
    assert writer.backlog_bytes == 0


def test_a_ring_that_is_kept_empty_uses_only_its_front():
    writer, reader, memory = open_ring(4096)
    for _ in range(100):
        writer.send(b"x" * 50)
        receive(reader)
    assert not any(memory[AT_DATA + 64 :])


def test_the_reader_is_rung_only_while_it_sleeps():
    writer, reader, _ = open_ring()
    writer.send(b"a")
    assert not reader.sleep()
    writer.send(b"b")
    assert not is_rung(reader)
    assert [receive(reader), receive(reader)] == [b"a", b"b"]
    assert reader.sleep()
    writer.send(b"c")
    assert is_rung(reader)
    reader.wake()
    assert not is_rung(reader)


def test_calls_out_of_order_are_refused():
    writer, reader, _ = open_ring()
    with pytest.raises(ValueError, match="peek first"):
        reader.release()
    with pytest.raises(ValueError, match="not reserved"):
        writer.commit(0)
    writer.reserve(8)
    with pytest.raises(ValueError, match="not reserved"):
        writer.commit(9)
    with pytest.raises(ValueError, match="open reservation"):
        writer.send(b"x")


@pytest.mark.parametrize("size", [51, 5000])
def test_a_message_above_the_readers_limit_is_refused(size):
    writer, reader, _ = open_ring(max_message_bytes=50)
    writer.send(bytes(size))
    with pytest.raises(MessageTooLarge, match=f"{size} bytes"):
        reader.peek()


def test_a_ring_has_no_name_and_all_its_pages():
    with ring_files(1 << 20) as files:
        status = os.fstat(files.memory)
        assert status.st_nlink == 0
        assert status.st_blocks * 512 >= 1 << 20
        assert all(os.get_inheritable(fd) for fd in files.fds)


def test_too_little_shared_memory_is_a_clear_error(monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    with pytest.raises(InvalidConfig, match=r"/dev/shm.*No space.*--shm-size"):
        create_ring(1 << 20)


@pytest.mark.parametrize("capacity", [0, 63, 1001, 1 << 31])
def test_an_impossible_capacity_is_refused(capacity):
    with pytest.raises(InvalidConfig, match="multiple of 8"):
        create_ring(capacity)


def test_an_unknown_layout_is_refused_by_its_version():
    with ring_files(256) as files:
        os.pwrite(files.memory, struct.pack("Q", 7), 0)
        with pytest.raises(UnsupportedVersion, match="version 7"):
            RingReader(files, 100)


@pytest.mark.parametrize(
    ("position", "number"),
    [(AT_TAIL, 1 << 40), (AT_TAIL, 8), (AT_RESTART, 3), (AT_RESTART, 512), (AT_DATA, 200)],
)
def test_the_reader_refuses_an_index_out_of_range(position, number):
    writer, reader, memory = open_ring()
    writer.send(b"hello")
    struct.pack_into("Q", memory, position, number)
    with pytest.raises(InvalidRequest, match="damaged"):
        reader.peek()


def test_the_writer_refuses_a_head_beyond_its_tail():
    writer, _, memory = open_ring()
    struct.pack_into("Q", memory, AT_HEAD, 64)
    with pytest.raises(InvalidRequest, match="damaged"):
        writer.reserve(1)


STEPS = st.tuples(
    st.sampled_from(["send", "send large", "commit", "abort", "read", "read", "peek", "flush"]),
    st.integers(0, 130),
)


@seeded
@given(st.sampled_from([64, 200, 256, 1024]), st.lists(STEPS, min_size=20, max_size=80))
def test_any_calls_deliver_every_message_in_order_with_no_lost_wake_up(capacity, steps):
    writer, reader, _ = open_ring(capacity)
    randbytes = random.Random(0).randbytes
    expected = deque()

    def read():
        if (message := receive(reader)) is not None:
            assert message == expected.popleft()

    for step, size in steps:
        if step.startswith("send"):
            message = randbytes(size * 20 if step == "send large" else size)
            writer.send(message[: size // 3], message[size // 3 :])
            expected.append(message)
        elif step in ("commit", "abort"):
            if (slot := writer.reserve(size)) is None:
                assert expected or size > writer.max_record_bytes
                continue
            slot[:] = message = randbytes(size)
            read()
            if step == "abort":
                writer.abort()
            else:
                writer.commit(size // 2)
                expected.append(message[: size // 2])
        else:
            {"read": read, "peek": reader.peek, "flush": writer.flush}[step]()

    # From here each end acts only when it is rung.
    while expected:
        if reader.sleep():
            assert is_rung(writer)
            writer.flush()
            assert is_rung(reader)
        reader.wake()
        read()
    assert (reader.peek(), writer.backlog_bytes) == (None, 0)


def test_scribbled_memory_gives_errors_or_messages_within_bounds():
    refusals = 0
    for seed in range(500):
        rng = random.Random(seed)
        writer, reader, memory = open_ring(max_message_bytes=2000)
        for _ in range(30):
            with suppress(InvalidRequest):
                writer.send(rng.randbytes(rng.choice([0, 9, 60, 120, 700])))
            position = rng.choice([AT_TAIL, AT_RESTART, AT_HEAD, AT_DATA + 8 * rng.randrange(32)])
            (old,) = struct.unpack_from("Q", memory, position)
            new = rng.choice([old, old, old + 8, old - 8, 0x7FFFFFFF, old ^ 1 << rng.randrange(64)])
            struct.pack_into("Q", memory, position, new % 2**64)
            try:
                assert len(receive(reader) or b"") <= 2000
            except (InvalidRequest, MessageTooLarge):
                refusals += 1
    assert refusals > 0
