"""Who gets rings from a shard, and how many do."""

import os
import select
import socket
from contextlib import ExitStack

import psutil
import pytest

import mq
from mq.client.net.shm import ShmConnection
from mq.protocol.shm import NoShmTicket, ShmTicket, socket_name
from mq.ring import create_sealed_ring
from mq.shard.shm.acceptor import CLIENT_BYTES, MAX_HANDSHAKES
from mq.testing import Cluster
from tests.shard.shm.ring_client import RingClient, get_ticket, knock, present, rings_of
from tests.waiting import eventually
from tests.wire_client import WireClient


def is_honoured(ticket, secret=None):
    peer, proof, memories = present(ticket, secret)
    peer.close()
    for memory in memories:
        os.close(memory)
    assert (proof, len(memories)) in ((ticket.proof, 2), (b"", 0))
    return bool(memories)


def test_a_ticket_is_good_once_and_nothing_else_is(wire):
    ticket = get_ticket(wire)
    for wrong in bytes(16), ticket.proof, ticket.secret[:-1], ticket.secret + b"!":
        assert not is_honoured(ticket, wrong)
    assert is_honoured(ticket)
    assert not is_honoured(ticket)


def test_a_client_elsewhere_gets_no_ticket(wire):
    refusal = get_ticket(wire, where=bytes(16))
    assert refusal == NoShmTicket("It runs on another machine or network namespace.", lasting=True)


def test_stalled_handshakes_take_a_bounded_number_of_descriptors(cluster, wire, unharmed):
    door = get_ticket(wire).socket_id
    with ExitStack() as stack:
        stalled = [stack.enter_context(knock(door)) for _ in range(2 * MAX_HANDSHAKES)]
        assert all(peer.recv(1) == b"" for peer in stalled[:MAX_HANDSHAKES])
        unharmed()


def test_a_client_that_leaves_costs_the_shard_nothing_more(cluster, wire):
    def sockets():
        return sum("mq-" in each.laddr for each in shard.net_connections("unix"))

    shard = psutil.Process(cluster.processes(1)["shard-0"])
    rings_before, sockets_before = rings_of(shard.pid), sockets()
    with RingClient(wire):
        assert len(rings_of(shard.pid) - rings_before) == 2
    eventually(lambda: rings_of(shard.pid) <= rings_before and sockets() <= sockets_before)


@pytest.mark.parametrize("knows_proof", [False, True], ids=["impostor", "unsealed"])
def test_a_client_takes_rings_only_with_the_proof_and_the_seals(knows_proof):
    ticket = ShmTicket(os.urandom(16), os.urandom(16), os.urandom(16))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(socket_name(ticket.socket_id))
        listener.listen()
        attachment = ShmConnection(ticket, pytest.fail)
        stack.callback(attachment.close)
        memory = os.memfd_create("unsealed") if knows_proof else create_sealed_ring(4096)
        stack.callback(os.close, memory)
        peer = stack.enter_context(listener.accept()[0])
        socket.send_fds(peer, [ticket.proof if knows_proof else ticket.secret], [memory, memory])
        select.select([attachment], [], [], 30)
        attachment.on_readable()
        assert not attachment.is_open
        assert ("sealed" if knows_proof else "ticket") in str(attachment.failure)


def test_the_limit_bounds_the_clients_and_zero_turns_the_path_off():
    def heavy_traffic_goes_by(transport):
        with mq.Producer(cluster.servers, transport=transport) as producer:
            for _ in range(6):
                producer.send("t", bytes(900_000)).result()
            return producer.transports()

    with Cluster(config={"shm_limit": CLIENT_BYTES}) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("t")
        with WireClient(cluster.servers) as wire:
            early = get_ticket(wire, "fetch")
            with RingClient(wire):
                assert not is_honoured(early)
                assert heavy_traffic_goes_by("auto") == {"tcp"}
                with pytest.raises(mq.InvalidConfig, match="all that its `shm_limit` allows"):
                    heavy_traffic_goes_by("shm")
            eventually(lambda: isinstance(get_ticket(wire), ShmTicket))
        assert heavy_traffic_goes_by("shm") == {"shm"}

        cluster.stop(1)
        cluster.start(1, config={"shm_limit": 0})
        assert heavy_traffic_goes_by("auto") == {"tcp"}
        with (
            mq.Consumer(cluster.servers, "t", transport="shm") as consumer,
            pytest.raises(mq.InvalidConfig, match=r"`shm_limit` allows none.*'auto'"),
        ):
            consumer.poll(30)
