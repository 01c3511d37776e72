"""What peers that never finish a message, or never read a reply, can make a node hold."""

import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest
import zmq

import mq
from mq.protocol.wire import Kind
from mq.testing import Cluster
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.channel import tcp_counts
from mq.transport.keys import Key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from tests.node.observing import record_of
from tests.waiting import eventually
from tests.wire_client import WireClient

MIB = 1 << 20
LARGE_FRAME = b"\x03" + MIB.to_bytes(8) + bytes(MIB)
EMPTY_FRAMES = b"\x01\x00" * (MIB // 2)
"""ZMTP frames, each of which says that more follow."""


@pytest.fixture(scope="module")
def node():
    with Cluster() as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("wide")
        with mq.Producer(cluster.servers) as producer:
            producer.send_many("wide", [bytes(100_000)] * 170)
        yield cluster


def begin_message(address, mebibyte, count):
    """A connection that has sent so much of one message, or as much as it could."""
    peer = socket.create_connection(Address.parse(address), 60)
    peer.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0"))
    heard = b""
    while b"READY" not in heard:
        heard += peer.recv(4096)
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    peer.sendall(bytes([4, len(ready)]) + ready)
    with suppress(ConnectionError):
        for _ in range(count):
            peer.sendall(mebibyte)
    return peer


def is_closed(peer):
    peer.setblocking(False)
    try:
        return peer.recv(4096) == b""
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def read_all(cluster):
    with mq.Consumer(cluster.servers, "wide", until="end", transport="tcp") as consumer:
        return sum(1 for _ in consumer)


@pytest.mark.parametrize("port", ["clients", "coordinator", "shard"])
def test_every_port_drops_a_message_that_outgrows_the_limit_before_it_ends(node, port):
    (known,) = eventually(lambda: record_of(node)["nodes"])
    address = {
        "clients": known["address"],
        "coordinator": known["coordinator_address"],
        "shard": known["shard_addresses"][0],
    }[port]
    before = node.processes(1)
    with begin_message(address, LARGE_FRAME, 24) as peer:
        eventually(lambda: is_closed(peer))
    assert read_all(node) == 170
    assert node.processes(1) == before


def test_empty_frames_count_as_the_memory_that_they_take(node):
    with begin_message(node.servers, EMPTY_FRAMES, 8) as peer:
        eventually(lambda: is_closed(peer))


def test_unfinished_messages_have_a_bound_together(node):
    with ExitStack() as held:
        peers = [
            held.enter_context(begin_message(node.servers, LARGE_FRAME, 17)) for _ in range(18)
        ]
        eventually(lambda: sum(map(is_closed, peers)) >= 3)
        assert read_all(node) == 170
        assert not all(map(is_closed, peers))


def test_clients_that_never_read_have_a_bound_together_and_a_slow_sender_is_not_blamed():
    with Cluster() as node, ExitStack() as held:
        with mq.Admin(node.servers) as admin:
            admin.create_topic("wide")
        with mq.Producer(node.servers) as producer:
            producer.send_many("wide", [bytes(100_000)] * 170)
        router = psutil.Process(node.processes(1)["router"])
        before = router.memory_info().rss
        slow = held.enter_context(begin_message(node.servers, LARGE_FRAME, 0))
        slow.sendall(b"\x02" + (16 * MIB).to_bytes(8))
        for _ in range(40):
            slow.sendall(bytes(MIB // 4))
            deaf = held.enter_context(WireClient(node.servers, rcvhwm=1, rcvbuf=1 << 16))
            request = deaf.fetch_body("wide")
            for _ in range(4):
                deaf.send(Kind.FETCH, 0, request)
        assert read_all(node) == 170
        assert router.memory_info().rss - before < 300 * MIB, "of 640 MB asked for"
        eventually(lambda: "It left replies unread" in node.log(1))
        assert not is_closed(slow)


def test_when_memory_is_short_the_stalled_go_first_and_the_earliest_may_finish(monkeypatch):
    """On a crowded link every large message is slow. If that counted, none would ever arrive."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("mq.transport.listening.time", clock)
    monkeypatch.setattr("mq.transport.listening.ALL_UNFINISHED_BYTES", 10 * MIB + 4096)
    with sockets.Context() as context, ExitStack() as cleanup:
        cleanup.callback(context.destroy)
        listener = socket.create_server(("127.0.0.1", 0))
        address = str(Address(*listener.getsockname()))
        router = sockets.router(context, send_queue=8, receive_queue=8)
        port = ListeningPort(Loop(), router, listener.detach(), print)

        def begin():
            peer = cleanup.enter_context(begin_message(address, LARGE_FRAME, 0))
            port._read_events()
            return peer

        def spend_a_second(*senders):
            def read_bytes():
                return sum(tcp_counts(fd)[0] for fd in port._connections)

            expected = read_bytes() + len(senders) * len(LARGE_FRAME)
            for peer in senders:
                peer.sendall(LARGE_FRAME)
            eventually(lambda: read_bytes() >= expected)
            clock.now += 1
            port._watch()

        earliest = begin()
        spend_a_second()
        spend_a_second(earliest)
        stalled = begin()
        spend_a_second(earliest, stalled)
        for _ in range(5):
            spend_a_second(earliest)
        latest = begin()
        spend_a_second(earliest, latest)
        spend_a_second(earliest, latest)
        assert len(port._connections) == 1
        eventually(lambda: is_closed(stalled) and is_closed(latest))
        assert not is_closed(earliest)


@pytest.mark.parametrize("key", [None, Key.generate()], ids=["plain", "curve"])
def test_whole_messages_that_wait_for_a_slow_process_drop_nobody(key, caplog):
    loop, received = Loop(), []
    with sockets.Context() as context, ExitStack() as cleanup:
        cleanup.callback(context.destroy)
        listener = socket.create_server(("127.0.0.1", 0))
        address = Address(*listener.getsockname())
        router = sockets.router(context, send_queue=8, receive_queue=8)
        curve.admit_nodes(loop, router, key, "test")
        port = ListeningPort(loop, router, listener.detach(), lambda got: received.append(len(got)))
        dealer = sockets.dealer(context)
        curve.present(dealer, key)
        sockets.connect(dealer, address)
        eventually(lambda: loop.turn(0.01) or dealer.poll(0, zmq.POLLOUT))
        for _ in range(4):
            dealer.send_multipart([b"header", *[bytes(300)] * 1000, bytes(12 * MIB)], copy=False)
        (connection,) = port._connections.values()
        eventually(lambda: tcp_counts(connection.fd)[0] > 48 * MIB)
        port._sweep_at = 0
        port._watch()
        eventually(lambda: loop.turn(0.01) or received == [1003] * 4)
        connection.measure(0)
        assert connection.undelivered_bytes < 1024, "only the handshake is uncounted"
        assert caplog.text == ""
