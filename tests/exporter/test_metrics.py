"""One node, scraped while it works."""

import os
import re
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

import mq
from mq.exporter.http import MAX_CONNECTIONS, MAX_REQUEST_BYTES
from mq.exporter.metrics import METRICS
from mq.protocol.wire import Kind
from mq.testing import Cluster
from tests.exporter.promtool import DEPLOY, promtool
from tests.exporter.scraping import get, scrape
from tests.waiting import eventually
from tests.wire_client import WireClient

AWKWARD = 'a "group" \\ {of="ours"} é'


@pytest.fixture(scope="module")
def node():
    with Cluster(shards=2, metrics=True) as cluster:
        yield cluster


@pytest.fixture
def admin(node):
    with mq.Admin(node.servers) as admin:
        yield admin


def produce(node, topic, count, **arguments):
    with mq.Producer(node.servers) as producer:
        for _ in range(count):
            producer.send(topic, b"x" * 100, **arguments)


def connect(node):
    return socket.create_connection(("127.0.0.1", int(node.metrics_url(1).split(":")[2][:-8])), 30)


def test_traffic_is_counted_exactly_and_outlives_its_topic(node, admin, topic):
    admin.create_topic(name := topic(), 4)
    for partition in range(4):
        produce(node, name, 250, partition=partition)
    for _ in range(2):
        with mq.Consumer(node.servers, name, until="end") as consumer:
            assert len(list(consumer)) == 1000
    size = sum(partition.size_bytes for partition in admin.describe_topic(name).partitions)

    seen = scrape(node, until=lambda s: s("mq_topic_messages_out_total", topic=name) == 2000)
    assert seen("mq_topic_messages_in_total", topic=name) == 1000
    assert seen("mq_topic_bytes_in_total", topic=name) == size
    assert seen("mq_topic_log_bytes", topic=name) == size
    assert seen("mq_topic_bytes_out_total", topic=name) == 2 * size
    for kind in ("produce", "fetch"):
        count = seen(f"mq_{kind}_duration_seconds_count")
        assert count == seen(f"mq_{kind}_duration_seconds_bucket", le="+Inf") >= 4

    admin.delete_topic(name)
    later = scrape(node, until=lambda s: s("mq_topic_log_bytes", topic=name) is None)
    assert later("mq_messages_in_total") >= seen("mq_messages_in_total") >= 1000


def test_lag_counts_what_is_not_committed_and_dates_the_oldest(node, admin, topic):
    admin.create_topic(name := topic(), 2)
    now_ms = int(time.time() * 1000)
    for partition, count, age_seconds in [(0, 5, 9000), (0, 7, 3000), (1, 2, 1000)]:
        produce(node, name, count, partition=partition, timestamp=now_ms - 1000 * age_seconds)
    admin.seek_group(AWKWARD, "earliest", name)
    admin.seek_group(AWKWARD, 5, name, partitions=[0])
    admin.seek_group("done", "latest", name)

    seen = scrape(node, until=lambda s: s("mq_group_lag_messages", group="done", topic=name) == 0)
    assert seen("mq_group_lag_seconds", group="done", topic=name) == 0
    assert seen("mq_group_lag_messages", group=AWKWARD, topic=name) == 9
    assert 3000 <= seen("mq_group_lag_seconds", group=AWKWARD, topic=name) < 4000


def test_a_marker_that_is_left_to_read_does_not_age(node, admin, topic):
    admin.create_topic(name := topic())
    with mq.Producer(node.servers, transactional_id=name) as producer, producer.transaction():
        producer.send(name, b"x")
    admin.seek_group(name, 1, name)
    seen = scrape(node, until=lambda s: s("mq_group_lag_messages", group=name) == 1)
    assert seen("mq_group_lag_seconds", group=name) == 0


def test_refusals_by_the_router_and_by_a_shard_are_counted(node):
    before = scrape(node)("mq_errors_total", error="InvalidRequest") or 0
    with WireClient(node.servers) as client:
        client.ask(Kind.PRODUCE, 0, b"nonsense")
        client.ask(Kind.CONTROL, 0xFFFF, b"nonsense")
    scrape(node, until=lambda s: s("mq_errors_total", error="InvalidRequest") == before + 2)


def test_all_that_is_defined_or_alerted_on_is_exported_and_passes_the_lint(node, admin, topic):
    admin.create_topic(name := topic())
    admin.seek_group(name, "latest", name)
    seen = scrape(node, until=lambda s: s("mq_group_members", group=name) == 0)
    exported = {sample.name for sample in seen.samples}
    defined = {m.name + "_sum" * (m.kind == "histogram") for m in METRICS}
    assert defined - exported == {"mq_kafka_connections"}
    assert set(re.findall(r"\bmq_\w+", (DEPLOY / "alerts.yml").read_text())) <= exported
    roles = {s.labels["process"] for s in seen.samples if s.name == "mq_process_resident_bytes"}
    assert roles == set(node.processes(1)) >= {"exporter", "shard-1"}
    promtool("check", "metrics", stdin=seen.text)


def test_the_manuals_table_follows_from_the_definitions():
    rows = ["| Metric | Labels | Meaning |", "|---|---|---|"]
    rows += [f"| `{m.name}` | {', '.join(m.source.labels)} | {m.meaning} |" for m in METRICS]
    table = "\n".join(rows)
    assert f"\n\n{table}\n\n" in (DEPLOY / "../docs/operations/monitoring.md").read_text(), table


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /health?verbose HTTP/1.0\n\n", b"200"),
        (b"GET /nowhere HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\n\r\n", b"405"),
        (b"\x16\x03\x01\xff\n\n", b"400"),
        (b"GET /metrics HTTP/1.1\r\n".ljust(MAX_REQUEST_BYTES + 1, b"x"), b"431"),
    ],
    ids=["sparse", "unknown", "post", "binary", "endless"],
)
def test_each_request_gets_the_status_that_fits(node, sent, status):
    def reply():
        with connect(node) as connection:
            connection.sendall(sent)
            return connection.makefile("rb").read()

    eventually(lambda: reply().split()[1] == status)


def test_idle_connections_take_bounded_room_and_keep_nobody_out(node):
    scrape(node)
    exporter = psutil.Process(node.processes(1)["exporter"])
    threads, fds = exporter.num_threads(), exporter.num_fds()
    with ExitStack() as idle:
        for _ in range(4 * MAX_CONNECTIONS):
            idle.enter_context(connect(node)).sendall(b"GET /met")
        eventually(lambda: get(node, 1, "ready").status == 200)
        assert exporter.num_fds() <= fds + MAX_CONNECTIONS + 1
        assert exporter.num_threads() <= threads + 1


def test_a_dead_exporter_is_replaced_and_nothing_else_is(node):
    scrape(node)
    before = node.processes(1)
    os.kill(before.pop("exporter"), signal.SIGKILL)
    scrape(node)
    assert before.items() < node.processes(1).items()


def test_a_node_without_metrics_runs_no_exporter(cluster):
    assert "exporter" not in cluster.processes(1)
