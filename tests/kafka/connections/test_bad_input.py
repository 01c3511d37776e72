"""Whatever one connection sends, or fails to, costs bounded memory and that connection alone."""

import gc
import os
import resource
import socket
import struct
from contextlib import ExitStack

import psutil
import pytest
from kio.schema.api_versions.v0 import ApiVersionsRequest
from kio.schema.errors import ErrorCode
from kio.schema.sync_group.v0.request import SyncGroupRequest, SyncGroupRequestAssignment

from mq.kafka.call import ApiCall, FileRange
from mq.transport.address import Address
from tests.kafka.raw import RawClient, frame
from tests.kafka.rig import ALONE, BROKEN, ECHO, Rig

MIB = 1 << 20
METADATA = 3


@pytest.mark.parametrize(
    ("sent", "logged"),
    [
        (struct.pack(">i", 2**31 - 1), "announced a request of 2,147,483,647 bytes"),
        (struct.pack(">i", -1), "announced a request of -1 bytes"),
        (bytes(8), "announced a request of 0 bytes"),
        (b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", "such as HTTP"),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01", "TLS handshake"),
        (b"\xff" + bytes(7) + b"\x01\x7f", "an mq client"),
        (frame(999, 0, b""), "API 999 in version 0"),
        (frame(METADATA, -1, b""), "API 3 in version -1"),
        (frame(METADATA, 9, b""), "Metadata in version 9"),
        (struct.pack(">ihh", 2 * MIB, ALONE, 0), "Alone request has 2,097,152 bytes"),
        (struct.pack(">ihhih", 10, ECHO, 0, 1, 500), "ends inside the header"),
        (frame(18, 3, b"\x7f", flexible=True), "ends inside a field"),
        (frame(BROKEN, 0, b""), "ZeroDivisionError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_closes_that_connection_and_the_log_says_why(sent, logged, caplog):
    with Rig() as rig:
        bystander, peer = rig.connect(), rig.connect()
        peer.send(sent)
        rig.until(peer.is_closed)
        assert bystander.is_served()
    assert logged in caplog.text


def test_a_flood_of_bad_connections_writes_few_lines(caplog):
    with Rig() as rig:
        for number in range(100):
            peer = rig.connect()
            peer.send(frame(BROKEN if number % 2 else 2000 + number, 0, b""))
            rig.until(peer.is_closed)
    assert len(caplog.records) < 30


def test_a_request_that_is_cut_off_gives_its_memory_back():
    with Rig() as rig:
        peer = rig.connect()
        peer.send(frame(ECHO, 0, bytes(MIB))[:-1])
        rig.until(lambda: rig.listener.buffers.allocated_bytes)
        peer.socket.close()
        rig.until(lambda: not rig.listener.connections)
        assert rig.listener.buffers.allocated_bytes == 0


def test_a_request_that_is_never_answered_is_freed_with_its_connection():
    """The pool no longer counts it, and a listener's garbage collector seldom runs."""
    with Rig() as rig:
        rig.connect().send(frame(ALONE, 0, bytes(MIB // 2)))
        rig.until(lambda: rig.calls)
        connection = rig.calls.pop().connection
        connection.close()
        calls = [each for each in gc.get_objects() if type(each) is ApiCall]
        assert not [call for call in calls if call.connection is connection]


@pytest.mark.parametrize("sent_bytes", [0, 3, 9, 20_000])
def test_a_connection_that_stalls_is_closed(sent_bytes):
    with Rig(stall_seconds=0.05) as rig:
        peer = rig.connect()
        peer.send(frame(ECHO, 0, bytes(MIB))[:sent_bytes])
        rig.until(peer.is_closed)
        assert rig.listener.buffers.allocated_bytes == 0


def test_a_connection_that_waits_for_its_reply_or_rests_has_not_stalled():
    with Rig(stall_seconds=0.05, sendfile_seconds=0.05) as rig:
        peers = []
        for key in ALONE, ECHO:
            peers.append(rig.connect())
            peers[-1].send(frame(key, 0, b""))
        for _ in range(2):
            rig.until(rig.connect().is_closed)
        assert not any(peer.is_closed() for peer in peers)


def test_a_reader_has_only_so_long_to_take_borrowed_files_however_long_it_may_stall():
    with (
        Rig(stall_seconds=3600, sendfile_seconds=0.05) as rig,
        open(os.memfd_create("log")) as file,
    ):
        peer, returned = rig.connect(), []
        peer.send(frame(ALONE, 0, b""))
        rig.until(lambda: rig.calls)
        (call,) = rig.calls
        os.truncate(file.fileno(), 64 * MIB)
        call.reply(FileRange(file.fileno(), 0, 64 * MIB), done=lambda: returned.append(True))
        rig.until(lambda: returned)
        assert call.connection.closed


def test_an_idle_connection_is_closed_in_the_end():
    with Rig(stall_seconds=0.02, idle_seconds=0.05) as rig:
        peer = rig.connect()
        peer.send(frame(ECHO, 0, b""))
        rig.until(peer.is_closed)
        assert peer.has_reply()


def test_promises_alone_keep_nobody_waiting():
    with Rig(request_memory_bytes=8 * MIB, contended_seconds=3600) as rig:
        for _ in range(100):
            rig.connect().send(frame(ECHO, 0, bytes(MIB - 100))[:1000])
        rig.settle()
        assert rig.connect().is_served(bytes(2 * MIB - 100))
        assert len(rig.listener.connections) == 101


def test_those_who_stall_with_all_the_memory_lose_it_to_one_who_waits():
    with Rig(request_memory_bytes=MIB, contended_seconds=0.05, stall_seconds=3600) as rig:
        for _ in range(20):
            rig.connect().send(frame(ECHO, 0, bytes(120_000))[:-1])
            rig.settle()
            assert rig.listener.buffers.allocated_bytes <= MIB + (128 << 10)
        peer = rig.connect()
        peer.send(frame(ECHO, 0, bytes(30_000)))
        assert peer.receive() == (0, bytes(30_000))


def test_more_large_requests_at_once_than_fit_are_all_served():
    body = bytes(500_000)
    with Rig(request_memory_bytes=MIB, contended_seconds=3600) as rig:
        peers = [rig.connect() for _ in range(20)]
        for peer in peers:
            peer.offer(frame(ECHO, 0, body))

        def all_answered():
            assert rig.listener.buffers.allocated_bytes <= MIB + (512 << 10)
            return all([peer.push() and peer.has_reply() for peer in peers])  # noqa: C419

        rig.until(all_answered)
        assert [peer.receive() for peer in peers] == [(0, body)] * 20


def answer_without_being_read(rig, reply):
    peer, begun = rig.connect(), len(rig.calls)
    peer.send(frame(ALONE, 0, b"") * 5)
    rig.until(lambda: len(rig.calls) > begun)
    rig.calls[-1].reply(reply)
    rig.settle()
    return rig.calls[-1].connection


def test_those_who_never_read_get_no_more_replies_and_share_a_limit():
    reply = bytes(64 * MIB)
    with Rig(reply_memory_bytes=150 * MIB) as rig:
        connections = [answer_without_being_read(rig, reply) for _ in range(3)]
        assert len(rig.calls) == 3
        assert [each.closed for each in connections] == [True, False, False]
        assert rig.connect().is_served()


def test_a_reply_that_is_never_read_is_given_up():
    with Rig(stall_seconds=0.05) as rig:
        connection = answer_without_being_read(rig, bytes(64 * MIB))
        rig.until(lambda: connection.closed)


def test_at_the_limit_a_silent_connection_makes_room_and_a_working_one_does_not():
    with Rig(connections=2) as rig:
        working, silent = rig.connect(), rig.connect()
        assert working.is_served()
        assert rig.connect().is_served()
        rig.until(silent.is_closed)
        rig.until(rig.connect().is_closed)
        assert working.is_served()


def test_without_descriptors_it_serves_those_it_has_and_accepts_again_later(caplog):
    with Rig(contended_seconds=0.08) as rig, ExitStack() as shortage:
        working = rig.connect()
        assert working.is_served()
        late = rig.connect()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        shortage.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        rig.until(lambda: caplog.records)
        assert working.is_served()
        shortage.close()
        assert "Too many open files" in caplog.text
        assert late.is_served()


def test_an_array_that_promises_billions_ends_only_its_connection(kafka):
    before = kafka.processes(1)
    with RawClient(kafka.kafka_servers) as client:
        client.send_body(METADATA, 1, struct.pack(">i", 2**31 - 1))
        assert client.is_closed()
    with RawClient(kafka.kafka_servers) as client:
        assert client.ask(ApiVersionsRequest()).error_code is ErrorCode.none
    assert kafka.processes(1) == before


def test_large_requests_that_are_refused_do_not_pile_up(kafka):
    listener = psutil.Process(kafka.processes(1)["kafka"])
    share = SyncGroupRequestAssignment(member_id="m", assignment=bytes(MIB // 2))
    request = SyncGroupRequest(
        group_id="no-such-group", generation_id=1, member_id="m", assignments=(share,)
    )
    before = listener.memory_info().rss
    with RawClient(kafka.kafka_servers) as client:
        for _ in range(200):
            assert client.ask(request).error_code is not ErrorCode.none
    assert listener.memory_info().rss - before < 60 * MIB


def test_hundreds_of_connections_that_each_promise_a_megabyte_cost_little(kafka):
    listener = psutil.Process(kafka.processes(1)["kafka"])
    before = listener.memory_info().rss
    with ExitStack() as stallers:
        for _ in range(700):
            peer = socket.create_connection(Address.parse(kafka.kafka_servers))
            stallers.enter_context(peer).sendall(struct.pack(">ihhi", MIB, METADATA, 1, 1))
        with RawClient(kafka.kafka_servers) as client:
            assert client.ask(ApiVersionsRequest()).error_code is ErrorCode.none
        assert listener.memory_info().rss - before < 50 * MIB
