"""Writes the archive of a release: three nodes' data folders and their store, after a kill.

Run it with that release's Python, as `python tests/released/write.py format-N.tar.xz`. An archive
is never written again. `expected.json` in it is what the release itself read back.
"""

import json
import sys
import tarfile
import time
from pathlib import Path

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient

import mq
from mq.testing import Cluster
from mq.transport.keys import Key, write_key

KEPT = {"retention.ms": -1, "segment.bytes": "64KiB"}
TOPICS = {
    "plain": (2, KEPT),
    "trimmed": (1, KEPT),
    "grown": (1, {"retention.ms": "36500d", "flush.messages": 1}),
    "table": (1, {"cleanup.policy": "compact", "segment.ms": "500ms"}),
    "ledger": (2, KEPT),
}


def write_plain(cluster, admin):
    for compression in (None, "lz4"):
        with mq.Producer(cluster.servers, compression=compression) as producer:
            for n in range(300):
                value = None if n % 50 == 0 else f"{compression} {n} " * 50
                sent = producer.send("plain", value, key=f"k{n % 7}", headers={"n": str(n)})
                producer.send("trimmed", f"{compression} {n}")
                if n % 10 == 0:
                    sent.result()
    for stage in ("before", "after"):
        if stage == "after":
            admin.add_partitions("grown", 3)
        with mq.Producer(cluster.servers) as producer:
            for n in range(20):
                producer.send("grown", stage, key=f"k{n}")


def write_table(cluster):
    with mq.Producer(cluster.servers) as producer:
        for turn in range(4):
            for n in range(turn, 40, turn + 1):
                producer.send("table", None if turn == 2 else f"{turn}", key=f"k{n}").result()
            time.sleep(2)


def write_transactions(cluster):
    with (
        mq.Consumer(cluster.servers, "plain", group="pipeline", commit="manual") as consumer,
        mq.Producer(cluster.servers, transactional_id="pipeline-1") as producer,
    ):
        for turn in range(6):
            records = consumer.poll(10, max_records=10)
            try:
                with producer.transaction(consumer):
                    for record in records:
                        producer.send("ledger", f"turn {turn}", key=record.key).result()
                    if turn % 3 == 1:
                        raise KeyError
            except KeyError:
                pass


def write_with_kafka_clients(cluster):
    servers = {"bootstrap.servers": cluster.kafka_servers}
    producer = kafka.Producer(servers | {"transactional.id": "kafka-1", "compression.type": "zstd"})
    producer.init_transactions()
    for end in (producer.abort_transaction, producer.commit_transaction):
        producer.begin_transaction()
        producer.produce("ledger", end.__name__, partition=0)
        producer.flush()
        end()
    consumer = kafka.Consumer(servers | {"group.id": "kafka", "auto.offset.reset": "earliest"})
    consumer.subscribe(["plain"])
    consumer.consume(25, 30)
    consumer.close()
    admin = AdminClient(servers)
    for deletion in admin.delete_records([kafka.TopicPartition("trimmed", 0, 123)]).values():
        deletion.result()


def snapshot(servers, credentials):
    """All that a client can read. The table is its latest values, since compaction goes on."""

    def text(data):
        return None if data is None else bytes(data).decode()

    def read(topic):
        with mq.Consumer(servers, topic, until="end", credentials=credentials) as consumer:
            return sorted(
                [
                    *(record.partition, record.offset, record.timestamp),
                    *(text(record.key), text(record.value)),
                    [[name, text(value)] for name, value in record.headers],
                ]
                for record in consumer
            )

    with mq.Admin(servers, credentials=credentials) as admin:
        records = {topic: read(topic) for topic in admin.list_topics()}
        latest = {record[3]: record for record in records["table"]}
        records["table"] = sorted(record for record in latest.values() if record[4] is not None)
        return {
            "records": records,
            "offsets": {
                group: sorted(
                    [each.topic, each.partition, each.committed]
                    for each in admin.describe_group(group).partitions
                )
                for group in admin.list_groups()
            },
            "rules": {
                principal.name: [
                    list(principal.keys),
                    sorted([rule.right, rule.resource, rule.pattern] for rule in principal.rules),
                ]
                for principal in admin.list_principals()
            },
        }


def main(archive):
    with Cluster(3, kafka=True) as cluster:
        with mq.Admin(cluster.servers) as admin:
            for name, (partitions, config) in TOPICS.items():
                admin.create_topic(name, partitions, config=config)
            admin.create_topic("deleted")
            admin.delete_topic("deleted")
            write_plain(cluster, admin)
            admin.seek_group("billing", -5, ["plain"])
        write_table(cluster)
        write_transactions(cluster)
        write_with_kafka_clients(cluster)

        write_key(key_file := cluster.folder / "cluster.key", Key.generate())
        for node in cluster.ids:
            cluster.stop(node)
        for node in cluster.ids:
            cluster.start(node, wait=False, config={"key_file": key_file, "kafka_listen": None})
        for node in cluster.ids:
            cluster.start(node)
        Path(cluster.new_key("billing")).rename(cluster.folder / "billing.key")
        secured = {"servers": cluster.servers, "credentials": cluster.credentials}
        with mq.Admin(**secured) as admin:
            admin.add_acl("billing", ["read"], topics=["plain"], groups=["billing*"])
        time.sleep(5)

        # These lie after the last checkpoint, and the transaction is still open at the kill.
        producer = mq.Producer(**secured)
        for n in range(5):
            producer.send("plain", f"last {n}", key=f"k{n}").result()
        expected = snapshot(**secured)
        dying = mq.Producer(**secured, transactional_id="dying", transaction_timeout=5, timeout=1)
        block = dying.transaction()
        block.__enter__()
        dying.send("ledger", "never committed", partition=1).result()
        for node in cluster.ids:
            cluster.kill(node)

        (cluster.folder / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(cluster.folder.iterdir()):
                if path.suffix != ".log":
                    tar.add(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1])
