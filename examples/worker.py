"""A worker that retries what fails, and sets aside what keeps failing.

Start a broker with scripts/run, then: .venv/bin/python examples/worker.py
Afterwards `mq dlq list invoices-dead` shows the bad invoice, and why it failed.
"""

import json
import signal

import mq


def bill(record: mq.Record) -> None:
    invoice = record.json()
    print(f"billed {invoice['customer']} {invoice['cents'] / 100:.2f}")


with mq.Admin() as admin:
    admin.create_topic("invoices", exist_ok=True)
    admin.create_topic("invoices-dead", exist_ok=True)

with mq.Producer(serializer=json.dumps) as producer:
    producer.send("invoices", {"customer": "ada", "cents": 1250})
    producer.send("invoices", {"customer": "bob"})
    producer.send("invoices", {"customer": "cyd", "cents": 700})

# Without `until` it works until it is told to stop. Further copies would share the partitions.
with mq.Consumer(topics="invoices", group="invoicing", until="end") as consumer:
    signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
    consumer.run(bill, retries=2, transient=(ConnectionError,), dead_letter="invoices-dead")
