"""A table rebuilt from a compacted topic, which keeps the latest record of each key.

Start a broker with scripts/run, then: .venv/bin/python examples/table.py
"""

import mq


def load(topic: str) -> dict[str, str]:
    """Whether or not compaction has run yet, reading from the start gives the same table."""
    table: dict[str, str] = {}
    with mq.Consumer(topics=topic, until="end") as consumer:
        for record in consumer:
            assert record.key is not None  # A compacted topic takes no record without one.
            if record.value is None:
                table.pop(record.key.decode(), None)
            else:
                table[record.key.decode()] = record.value.decode()
    return table


with mq.Admin() as admin:
    admin.create_topic("prices", partitions=3, config={"cleanup.policy": "compact"}, exist_ok=True)

with mq.Producer() as producer:
    producer.send("prices", "1.20", key="tea")
    producer.send("prices", "2.50", key="coffee")
    producer.send("prices", "3.00", key="cocoa")
    producer.send("prices", "1.40", key="tea")
    producer.send("prices", None, key="cocoa")  # a tombstone, which deletes the key

for item, price in sorted(load("prices").items()):
    print(item, price)
