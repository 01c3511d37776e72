"""Who gets through a handshake, and what the others are told."""

import asyncio
import socket
import threading
from pathlib import Path

import pytest
import zmq

import mq
from mq.protocol.control import GetMetadata
from mq.protocol.wire import ROUTER, Kind
from mq.transport.keys import Key, read_key, write_key
from tests.secured import NO_TIMEOUT, KeyedWire, User, batch, root
from tests.waiting import eventually


def list_topics(servers, **options):
    with mq.Admin(servers, **options) as admin:
        admin.list_topics()


def send(servers, **options):
    with mq.Producer(servers, **options) as producer:
        producer.send("any", b"value").result()


def poll(servers, **options):
    with mq.Consumer(servers, "any", **options) as consumer:
        consumer.poll(NO_TIMEOUT)


def poll_in_group(servers, **options):
    poll(servers, group="any", **options)


def list_topics_async(servers, **options):
    async def run():
        async with mq.aio.Admin(servers, **options) as admin:
            await admin.list_topics()

    asyncio.run(run())


@pytest.fixture
def stranger(secured, tmp_path):
    """A key for the cluster that nobody has allowed."""
    write_key(path := tmp_path / "key", Key.generate(read_key(Path(secured.credentials)).public))
    return path


@pytest.mark.parametrize("use", [list_topics, send, poll, poll_in_group, list_topics_async])
def test_an_unknown_key_is_refused_and_logged(secured, stranger, use):
    with pytest.raises(mq.Unauthorized, match=f"mq key allow NAME {read_key(stranger).public}"):
        use(secured.servers, credentials=stranger, timeout=NO_TIMEOUT)
    assert "127.0.0.1 came to the client port with the key mq-public-" in secured.log(1)


def test_a_client_without_credentials_is_told_to_give_some(secured):
    with pytest.raises(mq.Unauthorized, match="MQ_CREDENTIALS"):
        list_topics(secured.servers, timeout=NO_TIMEOUT)


def test_a_key_for_another_cluster_is_refused(secured, tmp_path):
    write_key(tmp_path / "key", Key.generate())
    with pytest.raises(mq.Unauthorized, match="does not have the cluster key"):
        list_topics(secured.servers, credentials=tmp_path / "key", timeout=NO_TIMEOUT)


def test_a_client_with_a_key_never_falls_back_to_plain(cluster, stranger):
    with pytest.raises(mq.Unauthorized, match="has no key"):
        list_topics(cluster.servers, credentials=stranger, timeout=NO_TIMEOUT)


def test_an_open_cluster_keeps_no_keys(cluster):
    with mq.Admin(cluster.servers) as admin, pytest.raises(mq.InvalidConfig, match="no key"):
        admin.allow_key("planted", Key.generate().public)


def test_a_proxy_with_nobody_behind_it_is_no_refusal(stranger):
    def hang_up(listener):
        while True:
            try:
                listener.accept()[0].close()
            except OSError:
                return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, args=[listener], daemon=True).start()
        with pytest.raises(mq.Unavailable):
            list_topics(f"127.0.0.1:{listener.getsockname()[1]}", credentials=stranger, timeout=1.5)
        listener.shutdown(socket.SHUT_RDWR)


def test_a_refused_client_gets_in_once_its_key_is_allowed(secured, stranger):
    with root(secured) as admin, mq.Admin(secured.servers, credentials=stranger) as client:
        with pytest.raises(mq.Unauthorized):
            client.whoami()
        admin.allow_key("latecomer", read_key(stranger).public)
        assert eventually(client.whoami, ignoring=mq.Unauthorized).name == "latecomer"


def test_a_revoked_keys_connection_is_closed_though_its_name_has_another_key(secured, topic):
    user = User(secured, admin={"cluster": True})
    successor = secured.new_key(user.name)
    with (
        KeyedWire(secured.address(1), successor) as new,
        user.wire() as old,
        user.admin() as admin,
        user.producer() as producer,
        old.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as old_closed,
        new.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as new_closed,
    ):
        admin.create_topic(name := topic())
        producer.send(name, b"before").result()
        for wire in old, new:
            assert wire.control(ROUTER, GetMetadata()).principal == user.name
        admin.revoke_key(user.name, read_key(Path(user.file)).public)
        assert old_closed.poll(30_000)
        assert isinstance(producer.send(name, b"after").exception(), mq.Unauthorized)
        with pytest.raises(mq.Unauthorized):
            admin.whoami()
        assert new.control(ROUTER, GetMetadata()).principal == user.name
        assert not new_closed.poll(0)
        for wire in old, new:
            wire.socket.disable_monitor()


def test_a_revoked_keys_open_connection_is_told_why_it_is_served_nothing(secured):
    user = User(secured)
    secured.new_key(user.name)
    with root(secured) as admin, user.wire() as old:
        assert old.control(ROUTER, GetMetadata()).principal == user.name
        admin.revoke_key(user.name, read_key(Path(user.file)).public)
        assert isinstance(old.control(ROUTER, GetMetadata()), mq.Unauthorized)


def test_revoking_a_key_ends_its_waiting_fetch(secured, topic):
    user = User(secured, read={"topics": (name := topic())})
    secured.new_key(user.name)
    with root(secured) as admin, user.wire() as wire:
        admin.create_topic(name)
        wire.send(Kind.FETCH, 0, wire.fetch_body(name, wait_ms=5000))
        wire.locate(name)
        admin.revoke_key(user.name, read_key(Path(user.file)).public)
        with User(secured, write={"topics": name}).wire() as writer:
            assert writer.produce(name, batch()) == [0]
        assert wire.receive() == b""


def test_a_peer_cannot_state_its_own_principal(secured):
    user, cluster_key = User(secured), read_key(Path(secured.credentials)).public
    with user.wire(routing_id=b"1234567\0@cluster") as wire:
        metadata = wire.control(ROUTER, GetMetadata())
    assert metadata.principal == user.name
    with root(secured) as admin, pytest.raises(mq.InvalidConfig, match="cluster key"):
        admin.allow_key(user.name, cluster_key)


def test_a_connection_whose_id_can_be_guessed_is_served_nothing(secured):
    with User(secured).wire(routing_id=None) as wire:
        assert isinstance(wire.control(ROUTER, GetMetadata()), mq.InvalidRequest)
