"""Real clients with certificates, on a secured cluster."""

import asyncio
import time

import aiokafka
import aiokafka.helpers
import confluent_kafka
import kafka as kafka_python
import pytest
from kio.schema.metadata.v1 import MetadataRequest

from tests.kafka.certificates import Holder
from tests.kafka.raw import PATIENCE_SECONDS
from tests.secured import root

LARGE = bytes(range(256)) * 2000


def test_the_three_python_clients_read_what_each_other_wrote(kafka_tls, authority):
    holder, servers = Holder(kafka_tls, authority), kafka_tls.kafka_servers
    name, (ca, cert, key) = holder.name, map(str, holder.identity)
    with root(kafka_tls) as admin:
        admin.create_topic(name)
        admin.create_topic(f"{name}-closed")
        admin.add_acl(name, ["read", "write"], topics=name, groups=name, transactional_ids=name)
        admin.add_acl(name, "read", topics=f"{name}-closed")
    librdkafka = {
        "bootstrap.servers": servers,
        "security.protocol": "SSL",
        "ssl.ca.location": ca,
        "ssl.certificate.location": cert,
        "ssl.key.location": key,
    }
    common = {"bootstrap_servers": servers, "security_protocol": "SSL"}
    files = {"ssl_cafile": ca, "ssl_certfile": cert, "ssl_keyfile": key}

    producer = confluent_kafka.Producer(librdkafka | {"transactional.id": name})
    producer.init_transactions(PATIENCE_SECONDS)
    producer.begin_transaction()
    producer.produce(name, LARGE)
    producer.commit_transaction(PATIENCE_SECONDS)

    producer = kafka_python.KafkaProducer(**common, **files)
    producer.send(name, b"kafka-python").get(PATIENCE_SECONDS)
    with pytest.raises(kafka_python.errors.TopicAuthorizationFailedError):
        producer.send(f"{name}-closed", b"denied").get(PATIENCE_SECONDS)
    producer.close()

    async def write_and_read():
        context = aiokafka.helpers.create_ssl_context(cafile=ca, certfile=cert, keyfile=key)
        options = common | {"ssl_context": context}
        async with aiokafka.AIOKafkaProducer(**options) as producer:
            await producer.send_and_wait(name, b"aiokafka")
        async with aiokafka.AIOKafkaConsumer(name, auto_offset_reset="earliest", **options) as c:
            return [(await c.getone()).value for _ in range(3)]

    written = [LARGE, b"kafka-python", b"aiokafka"]
    assert asyncio.run(asyncio.wait_for(write_and_read(), PATIENCE_SECONDS)) == written

    waits = {"auto_offset_reset": "earliest", "consumer_timeout_ms": PATIENCE_SECONDS * 1000}
    consumer = kafka_python.KafkaConsumer(name, **waits, **common, **files)
    assert [next(consumer).value for _ in written] == written
    consumer.close()

    consumer = confluent_kafka.Consumer(
        librdkafka | {"group.id": name, "auto.offset.reset": "earliest"}
    )
    consumer.subscribe([name])
    assert [each.value() for each in consumer.consume(3, PATIENCE_SECONDS)] == written
    consumer.close()


def test_revoking_a_name_shuts_out_its_certificates_so_far_on_every_node(kafka_tls, authority):
    holder, everything = Holder(kafka_tls, authority), MetadataRequest(topics=None)
    with root(kafka_tls) as admin:
        admin.create_topic(holder.name)
        holder.set_rules(admin, ("read", "topics", holder.name))
        clients = [holder.connect(kafka_tls.kafka_address(node_id)) for node_id in kafka_tls.ids]
        assert all(client.ask(everything).topics for client in clients)
        revoked_before_ms = admin.revoke_key(holder.name).certificates_revoked_before
    for client in clients:
        with client:
            assert client.is_closed()
    with pytest.raises(OSError), holder.connect() as client:  # noqa: PT011
        client.ask(everything)

    time.sleep(max(0, revoked_before_ms // 1000 + 1.1 - time.time()))  # Certificates count seconds.
    holder.identity = authority.issue(f"/CN={holder.name}")
    with holder.connect() as client:
        assert client.ask(everything).topics
