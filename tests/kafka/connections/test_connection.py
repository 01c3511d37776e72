import os
import time
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.kafka.call import FileRange
from mq.kafka.connections.stream import PlainStream
from mq.kafka.connections.time_slicer import TimeSlicer
from mq.kafka.limits import MAX_CALLS_IN_FLIGHT
from mq.transport.loop import Loop
from tests.kafka.raw import frame
from tests.kafka.rig import ALONE, ECHO, PIPELINED, Rig

SIZES = st.integers(0, 40) | st.integers(8150, 8200) | st.integers(16_350, 16_400) | st.just(70_000)


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


def numbered(*keys):
    return b"".join(frame(key, 0, b"%d" % number, number) for number, key in enumerate(keys))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    sizes=st.lists(SIZES, min_size=1, max_size=6),
    cuts=st.lists(st.integers(1, 12) | st.integers(1, 20_000), max_size=25),
    memory=st.sampled_from([1, 64 << 10, 256 << 20]),
)
def test_requests_arrive_whole_however_their_bytes_are_cut(sizes, cuts, memory):
    bodies = [Random(number).randbytes(size) for number, size in enumerate(sizes)]
    stream = b"".join(frame(ECHO, 0, body, number) for number, body in enumerate(bodies))
    with Rig(request_memory_bytes=memory) as rig:
        peer = rig.connect()
        for cut in cuts:
            peer.send(stream[:cut])
            stream = stream[cut:]
            rig.loop.turn(0)
        peer.send(stream)
        assert [peer.receive() for _ in bodies] == list(enumerate(bodies))
        assert rig.listener.buffers.allocated_bytes == 0


def test_replies_go_in_the_order_of_their_requests_and_some_have_none(rig):
    peer = rig.connect()
    peer.send(numbered(PIPELINED, PIPELINED, PIPELINED))
    rig.until(lambda: len(rig.calls) == 3)
    rig.calls[2].reply(b"thi", b"", memoryview(b"rd"))
    rig.calls[1].no_reply()
    rig.settle()
    assert not peer.has_reply()
    rig.calls[0].reply(b"first")
    assert [peer.receive(), peer.receive()] == [(0, b"first"), (2, b"third")]


def test_a_call_that_is_not_pipelined_runs_alone(rig):
    rig.connect().send(numbered(PIPELINED, ALONE, PIPELINED, ALONE))
    for begun in range(1, 5):
        rig.until(lambda begun=begun: len(rig.calls) >= begun)
        rig.settle()
        assert len(rig.calls) == begun
        rig.calls[-1].reply()


def test_a_connection_is_not_read_while_too_many_of_its_calls_are_open(rig):
    rig.connect().send(numbered(*[PIPELINED] * 100))
    rig.until(lambda: len(rig.calls) >= MAX_CALLS_IN_FLIGHT)
    rig.settle()
    assert len(rig.calls) == MAX_CALLS_IN_FLIGHT
    for call in list(rig.calls):
        call.no_reply()
    rig.until(lambda: len(rig.calls) == 100)


@pytest.mark.parametrize("closes", [False, True])
def test_a_body_that_is_still_needed_is_not_lent_to_another_request(rig, closes):
    body = b"a" * 20_000
    rig.connect().send(frame(ALONE, 0, body))
    rig.until(lambda: rig.calls)
    (call,) = rig.calls
    call.connection.hold()
    call.reply()
    if closes:
        call.connection.close()
    assert rig.connect().is_served(b"b" * 20_000)
    assert call.body == body


def test_what_a_client_sent_before_it_closed_is_served_after_a_hold(rig):
    peer = rig.connect()
    peer.send(numbered(PIPELINED))
    rig.until(lambda: rig.calls)
    release = rig.calls[0].connection.hold()
    peer.send(numbered(PIPELINED, PIPELINED))
    peer.socket.close()
    rig.settle()
    assert len(rig.calls) == 1
    release()
    rig.until(lambda: not rig.listener.connections)
    assert len(rig.calls) == 3


def test_a_request_is_served_whenever_the_socket_takes_the_reply_before_it():
    class Full(PlainStream):
        refusals = 0

        def send(self, buffers, more):
            if Full.refusals:
                Full.refusals -= 1
                raise BlockingIOError
            return super().send(buffers, more)

    with Rig(lambda loop, limits: Full) as rig:
        peer = rig.connect()
        for refusals in range(1, 5):
            peer.send(numbered(ALONE, ECHO))
            rig.until(lambda: rig.calls)
            Full.refusals = refusals
            rig.calls.pop().reply(b"first")
            assert [peer.receive(), peer.receive()] == [(0, b"first"), (1, b"1")]


def test_a_connection_that_cannot_go_on_gives_up_its_place_in_the_queue_for_memory():
    body = b"a" * 20_000
    with Rig(request_memory_bytes=40 << 10, contended_seconds=600, stall_seconds=600) as rig:
        stuck = rig.connect()
        stuck.send(numbered(PIPELINED))
        rig.until(lambda: rig.calls)
        rig.connect().send(frame(ALONE, 0, body))
        rig.until(lambda: len(rig.calls) == 2)
        stuck.send(frame(ECHO, 0, body, 5))
        rig.settle()
        release = rig.calls[0].connection.hold()
        for call in rig.calls:
            call.no_reply()
        assert rig.connect().is_served(b"b" * 10_000)
        assert not stuck.has_reply()
        release()
        assert stuck.receive() == (5, body)


def test_a_reply_may_mix_buffers_and_ranges_of_a_file(rig, tmp_path):
    content = Random(1).randbytes(6 << 20)
    (tmp_path / "log").write_bytes(content)
    peer, done = rig.connect(), []
    peer.send(numbered(ALONE))
    rig.until(lambda: rig.calls)
    with (tmp_path / "log").open("rb") as file:
        ranges = FileRange(file.fileno(), 5, len(content) - 5), FileRange(file.fileno(), 0, 5)
        rig.calls[0].reply(content, ranges[0], b"|", ranges[1], done=lambda: done.append(True))
        rig.settle()
        assert not done
        assert peer.receive() == (0, content + content[5:] + b"|" + content[:5])
    assert done == [True]


def test_a_file_that_ends_early_closes_the_connection(rig):
    peer, done = rig.connect(), []
    peer.send(numbered(ALONE))
    rig.until(lambda: rig.calls)
    with open(os.memfd_create("log"), "rb") as file:
        rig.calls[0].reply(FileRange(file.fileno(), 0, 10), done=lambda: done.append(True))
        rig.until(peer.is_closed)
    assert done == [True]


def test_a_close_ends_every_reply_once_whether_queued_or_yet_to_come(rig):
    peer, ended = rig.connect(), []
    peer.send(numbered(PIPELINED, PIPELINED))
    rig.until(lambda: len(rig.calls) == 2)
    first, second = rig.calls
    first.connection.on_close(lambda: ended.append("connection"))
    second.reply(b"queued", done=lambda: ended.append("second"))
    peer.socket.close()
    rig.until(lambda: first.connection.closed)
    first.reply(b"late", done=lambda: ended.append("first"))
    rig.settle()
    assert ended == ["second", "connection", "first"]


def test_connections_with_dear_requests_take_turns_and_the_loop_goes_on():
    served, loop = [], Loop()
    turns = TimeSlicer(loop, 0.001)

    def greedy(name):
        def proceed():
            loop.soon(proceed)
            while turns.admit(proceed):
                served.append(name)
                time.sleep(0.002)

        return proceed

    for name in "abc":
        loop.soon(greedy(name))
    for _ in range(9):
        loop.turn(0)
    assert len(served) == 9
    assert min(map(served.count, "abc")) >= 2
