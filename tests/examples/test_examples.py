"""Each program in examples/, run as its first lines say."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import mq

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start(cluster):
    started = []

    def start_example(name, *arguments):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        environment = os.environ | {"MQ_SERVERS": cluster.servers}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        started.append(process)
        return process

    yield start_example
    for process in started:
        with process:
            process.kill()


def lines(process):
    output = process.stdout.read()
    assert process.wait() == 0
    return output.splitlines()


def test_every_example_has_a_test_here():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {
        name.split("_")[2] for name in globals() if name.startswith("test_the_")
    }


def test_the_worker_bills_the_good_invoices_and_sets_the_bad_one_aside(start, cluster):
    assert lines(start("worker")) == ["billed ada 12.50", "billed cyd 7.00"]
    with mq.Consumer(cluster.servers, "invoices-dead", until="end") as consumer:
        (letter,) = map(mq.DeadLetter.of, consumer)
    assert letter.record.json() == {"customer": "bob"}
    assert (letter.attempts, letter.error) == (3, "KeyError: 'cents'")


def test_the_pipeline_books_each_transfer_once(start):
    assert lines(start("pipeline")) == ["ada -500", "bob 300", "cyd 200"]
    assert lines(start("pipeline")) == ["ada -1000", "bob 600", "cyd 400"]


def test_the_table_has_the_latest_value_of_each_key_that_is_not_deleted(start):
    assert lines(start("table")) == ["coffee 2.50", "tea 1.40"]


def test_the_service_stores_lines_counts_them_and_stops_cleanly(start, cluster):
    service = start("service", "0")
    port = int(service.stdout.readline().split()[-1])
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"/home\r\n/home\n")
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile() as replies:
            assert replies.read() == "stored at 0\nstored at 1\n"
    assert service.stdout.readline() == "visit 1 to b'/home'\n"
    assert service.stdout.readline() == "visit 2 to b'/home'\n"
    service.terminate()
    assert lines(service) == []
    with mq.Admin(cluster.servers) as admin:
        assert admin.describe_group("counting").partitions[0].committed == 2
