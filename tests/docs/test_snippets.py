"""The Python in the README and the SDK's manual runs, a page at a time and in order.

Each page finds a cluster that holds only the topic "orders", with a few records in JSON.
"""

import json
import signal

import pytest

import mq
from mq.testing import Cluster
from tests.docs.pages import ROOT, python_blocks

PAGES = [
    "README.md",
    "docs/guide/sdk.md",
    "docs/guide/groups.md",
    "docs/guide/transactions.md",
    "docs/guide/asyncio.md",
]


@pytest.fixture(scope="module")
def own_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def orders(own_cluster, monkeypatch):
    monkeypatch.setenv("MQ_SERVERS", own_cluster.servers)
    with mq.Admin() as admin, mq.Producer(serializer=json.dumps) as producer:
        for group in admin.list_groups():
            admin.delete_group(group)
        for topic in admin.list_topics():
            admin.delete_topic(topic)
        admin.create_topic("orders", partitions=6)
        for number in range(12):
            producer.send("orders", {"paid": number}, key=f"order-{number}")
    on_terminate = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, on_terminate)


@pytest.mark.usefixtures("orders")
@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_of_a_page_run(page, caplog):
    blocks, namespace = python_blocks(ROOT / page), {"__name__": "__main__"}
    assert blocks
    for block in blocks:
        exec(compile(block, ROOT / page, "exec"), namespace)
    assert caplog.messages == []
