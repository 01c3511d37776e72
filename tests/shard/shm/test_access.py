"""Access control holds through rings as it does over TCP."""

from pathlib import Path

import pytest

import mq
from mq.protocol import fetch, produce
from mq.protocol.shm import ShmTicket
from mq.transport.keys import read_key
from tests.secured import User, batch, root
from tests.shard.shm.ring_client import RingClient, get_ticket, present
from tests.waiting import eventually


@pytest.fixture
def name(secured, topic):
    with root(secured) as admin:
        admin.create_topic(created := topic())
    return created


def test_rings_have_the_rights_of_the_key_that_asked_for_them(secured, name):
    writer = User(secured, write={"topics": name}, read={"topics": "another"})
    reader = User(secured, read={"topics": name}, write={"topics": "another"})
    with writer.producer(transport="shm") as producer:
        producer.send(name, b"allowed").result()
    with reader.consumer(name, transport="shm") as consumer:
        assert next(consumer).value == b"allowed"
    with reader.wire() as wire, RingClient(wire) as client:
        (result,) = produce.decode_reply(client.ask(wire.produce_body(name, batch())))
        assert isinstance(result, mq.Unauthorized)
    with writer.wire() as wire, RingClient(wire, "fetch") as client:
        ((_, notice),) = fetch.decode_reply(client.ask(wire.fetch_body(name)))
        assert isinstance(notice.failure.error(), mq.Unauthorized)


def test_a_rule_that_is_removed_stops_an_open_ring(secured, name):
    user = User(secured, write={"topics": name})
    with user.wire() as wire, RingClient(wire) as client, root(secured) as admin:
        body = wire.produce_body(name, batch())
        assert produce.decode_reply(client.ask(body)) == [0]
        admin.remove_acl(user.name, "write", topics=name)
        eventually(lambda: isinstance(produce.decode_reply(client.ask(body))[0], mq.Unauthorized))


def test_a_revoked_key_loses_its_rings_and_tickets_though_its_name_has_another(secured, name):
    user = User(secured, write={"topics": name})
    with user.wire() as wire, RingClient(wire) as client, root(secured) as admin:
        ticket = get_ticket(wire)
        assert isinstance(ticket, ShmTicket)
        secured.new_key(user.name)
        admin.revoke_key(user.name, read_key(Path(user.file)).public)
        eventually(client.is_dropped)
        peer, _, memories = present(ticket)
        peer.close()
        assert memories == []


def test_the_other_keys_of_a_name_keep_their_rings_and_get_new_ones(secured, name):
    user = User(secured, write={"topics": name})
    old = secured.new_key(user.name)
    with user.wire() as wire, RingClient(wire) as client, root(secured) as admin:
        admin.revoke_key(user.name, read_key(Path(old)).public)
        assert produce.decode_reply(client.ask(wire.produce_body(name, batch()))) == [0]
        assert isinstance(get_ticket(wire), ShmTicket)
