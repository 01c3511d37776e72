"""The behaviour of libzmq that the broker relies on."""

import socket
import weakref

import pytest
import zmq

from mq.transport import sockets
from mq.transport.address import Address
from mq.transport.channel import LARGE_FRAME_BYTES, Channel, release_sent
from mq.transport.loop import Loop
from mq.transport.zmq_port import ZmqPort
from tests.waiting import eventually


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
    assert not Channel(router).send([b"nobody", b"hello"])
    with sockets.dealer(router.context) as unconnected:
        assert not Channel(unconnected).send([b"hello"])


def test_a_send_fails_rather_than_waits_for_a_peer_that_reads_nothing(pair):
    router, dealer = pair
    dealer.send(b"hello")
    peer, _ = router.recv_multipart()
    assert not all(Channel(router).send([peer, bytes(1 << 20)]) for _ in range(100))


def test_a_message_arrives_whole_with_frames_of_any_size(pair):
    router, dealer = pair
    sizes = (0, 1, LARGE_FRAME_BYTES - 1, LARGE_FRAME_BYTES, 1 << 20, 0)
    frames = [bytes([number]) * size for number, size in enumerate(sizes)]
    dealer.poll(flags=zmq.POLLOUT)
    assert Channel(dealer).send(frames)
    channel = Channel(router)
    router.poll()
    assert channel.receive()[1:] == frames
    assert channel.receive() is None


def test_a_large_frame_is_held_until_it_has_left_or_its_send_has_failed(pair):
    router, dealer = pair
    channel = Channel(router)
    dealer.send(b"hello")
    peer, _ = router.recv_multipart()
    held = []
    while len(held) < 100:
        frame = memoryview(bytes(1 << 20))
        held.append(weakref.ref(frame))
        channel.send([peer, frame])
    del frame
    release_sent()
    assert 0 < sum(frame() is not None for frame in held) < 50
    dealer.close()
    eventually(lambda: channel.receive() is None and not any(frame() for frame in held))


def test_a_closed_channel_receives_nothing(pair):
    router, dealer = pair
    dealer.send(b"hello")
    router.poll()
    channel = Channel(router)
    channel.close()
    assert channel.receive() is None


def test_a_port_delivers_a_burst_that_rang_the_descriptor_once(pair):
    router, dealer = pair
    received = []
    loop = Loop()
    ZmqPort(loop, router, lambda frames: received.append(frames[1]))
    burst = [b"%d" % number for number in range(200)]
    for message in burst:
        dealer.send(message)
    while len(received) < len(burst):
        loop.turn()
    assert received == burst
