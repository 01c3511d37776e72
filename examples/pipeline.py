"""An exactly-once pipeline: each transfer becomes one debit and one credit, whatever crashes.

Start a broker with scripts/run, then: .venv/bin/python examples/pipeline.py
"""

import json
from collections import Counter

import mq

with mq.Admin() as admin:
    admin.create_topic("transfers", exist_ok=True)
    admin.create_topic("ledger", partitions=3, exist_ok=True)

with mq.Producer(serializer=json.dumps) as producer:
    producer.send("transfers", {"from": "ada", "to": "bob", "cents": 500})
    producer.send("transfers", {"from": "bob", "to": "cyd", "cents": 200})

# Each worker needs a transactional_id of its own, and the same one after a restart.
with (
    mq.Consumer(topics="transfers", group="booking", commit="manual", until="end") as consumer,
    mq.Producer(transactional_id="booking-1", serializer=json.dumps) as producer,
):
    for records in consumer.batches(wait=0.1):
        try:
            # The entries and the consumer's offsets are committed together, or not at all.
            with producer.transaction(consumer):
                for transfer in (record.json() for record in records):
                    producer.send("ledger", -transfer["cents"], key=transfer["from"])
                    producer.send("ledger", transfer["cents"], key=transfer["to"])
        except (mq.TransactionAborted, mq.CommitUnknown):
            continue  # Unless they were committed, these records come again.

balances: Counter[str] = Counter()
with mq.Consumer(topics="ledger", until="end") as consumer:
    for record in consumer:
        balances[(record.key or b"").decode()] += record.json()
for account, cents in sorted(balances.items()):
    print(account, cents)
