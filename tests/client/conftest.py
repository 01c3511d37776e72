import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

import mq
from tests.client.consumer.members import Worker


def pytest_generate_tests(metafunc):
    """A test's own `transport` mark goes before its module's, and $MQ_TRANSPORT before both."""
    mark = metafunc.definition.get_closest_marker("transport")
    if mark and len(mark.args) > 1 and not os.environ.get("MQ_TRANSPORT"):
        metafunc.parametrize("marked_transport", mark.args, indirect=True)


@pytest.fixture(autouse=True)
def marked_transport(request, monkeypatch):
    mark = request.node.get_closest_marker("transport")
    if not os.environ.get("MQ_TRANSPORT"):
        name = getattr(request, "param", mark.args[0] if mark else "tcp")
        monkeypatch.setenv("MQ_TRANSPORT", name)


@pytest.fixture
def admin(cluster):
    with mq.Admin(cluster.servers) as made:
        yield made


@pytest.fixture
def producer(cluster):
    with mq.Producer(cluster.servers) as made:
        yield made


@pytest.fixture
def new_topic(admin, topic):
    """`new_topic(partitions=1, config=None)` creates a topic and gives its name."""

    def create(partitions=1, config=None):
        name = topic()
        admin.create_topic(name, partitions, config=config)
        return name

    return create


@pytest.fixture
def read(cluster):
    """`read(name)` gives all the records that a topic has."""

    def read_all(name, **options):
        with mq.Consumer(cluster.servers, name, **{"until": "end"} | options) as consumer:
            return list(consumer)

    return read_all


@pytest.fixture
def refusing(admin, new_topic):
    """A topic whose sends fail only at the broker, so that `send` itself never raises."""
    name = new_topic()
    admin.seek_group(name, "latest", name)
    return "__offsets"


@pytest.fixture
def program(cluster, new_topic, tmp_path):
    """Runs Python code in which `T` names a new topic. `first` comes before `import mq`."""
    started = []

    def start(code, first=""):
        path = tmp_path / f"program{len(started)}.py"
        imports = "import atexit, mq, os, signal, sys, threading, time"
        path.write_text(f"{first}\n{imports}\nT = {start.topic!r}\n{textwrap.dedent(code)}")
        started.append(
            subprocess.Popen(
                [sys.executable, "-W", "ignore:This process:DeprecationWarning", path],
                env=os.environ | {"MQ_SERVERS": cluster.servers},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    start.topic = new_topic()
    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def group(topic):
    return topic()


@pytest.fixture
def filled(new_topic, producer):
    """`filled(count, partitions=1)` gives a topic with so many records in each partition."""

    def fill(count, partitions=1):
        name = new_topic(partitions)
        for partition in range(partitions):
            for number in range(count):
                producer.send(name, f"{partition}:{number}", partition=partition)
        producer.flush()
        return name

    return fill


@pytest.fixture
def join(cluster, group):
    """`join(name, **options)` gives a member of the test's group, closed when the test ends."""
    with ExitStack() as members:

        def make(name, **options):
            consumer = mq.Consumer(cluster.servers, name, group=group, **options)
            members.callback(consumer.close)
            return consumer

        yield make


@pytest.fixture
def committed(admin, group):
    """`committed()` gives the group's offsets, in order of partition."""

    def offsets():
        partitions = admin.describe_group(group).partitions
        return [each.committed for each in sorted(partitions, key=lambda each: each.partition)]

    return offsets


@pytest.fixture
def spawn(cluster, group, tmp_path):
    """`spawn(name, **plan)` starts a member in a process of its own. All write to one file."""
    with ExitStack() as workers:
        yield lambda name, **plan: workers.enter_context(
            Worker(cluster.servers, name, group, tmp_path / "output", **plan)
        )
