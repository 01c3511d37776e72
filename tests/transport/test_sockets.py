"""The behaviour of libzmq that the broker relies on."""

import socket

import pytest

from mq.transport import sockets
from mq.transport.address import Address
from mq.transport.loop import Loop, Port


@pytest.fixture
def pair():
    context = sockets.Context()
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(*listener.getsockname())
    router = sockets.router(context, send_queue=2, receive_queue=1000)
    sockets.adopt(router, listener.detach())
    dealer = sockets.dealer(context, receive_queue=1)
    sockets.connect(dealer, address)
    yield router, dealer
    context.destroy()


def test_a_send_fails_rather_than_waits_for_an_absent_peer(pair):
    router, _ = pair
    assert not sockets.send(router, [b"nobody", b"hello"])
    with sockets.dealer(router.context) as unconnected:
        assert not sockets.send(unconnected, [b"hello"])


def test_a_send_fails_rather_than_waits_for_a_peer_that_reads_nothing(pair):
    router, dealer = pair
    dealer.send(b"hello")
    peer, _ = router.recv_multipart()
    assert not all(sockets.send(router, [peer, bytes(1 << 20)]) for _ in range(100))


def test_frames_that_do_not_fit_are_dropped_and_their_true_size_reported(pair):
    router, dealer = pair
    dealer.send_multipart([b"abc", b"def", b"ghi"])
    dealer.send(b"next")
    buffer = bytearray(4)
    router.recv()
    assert sockets.receive_rest(router, memoryview(buffer)) == 9
    assert buffer == b"abcd"
    assert router.recv_multipart()[1] == b"next"


def test_a_port_delivers_a_burst_that_rang_the_descriptor_once(pair):
    router, dealer = pair
    received = []
    loop = Loop()
    Port(loop, router, lambda source: received.append(source.recv_multipart()[1]))
    burst = [b"%d" % number for number in range(200)]
    for message in burst:
        dealer.send(message)
    while len(received) < len(burst):
        loop.turn()
    assert received == burst
