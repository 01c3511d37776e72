"""The order of the tests, and fixtures for every test that needs real processes."""

import re
import signal
import uuid

import pytest

import mq

SLOWEST_FIRST = [
    "chaos",
    "simulation",
    "faults",
    "node",
    "security",
    "cli",
    "testing",
    "bench",
    "client",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "transport(*names): see tests/client/conftest.py")
    # pytest parses mq's modules, as a plugin's. Python 3.11 can fail at that on two threads.
    for name in mq.__all__:
        getattr(mq, name)
    # A shell's background job ignores SIGINT, and so would the processes that tests send it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The quick tests go last, where they let the workers finish together."""
    ranks = {f"tests/{folder}": rank for rank, folder in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: ranks.get("/".join(item.nodeid.split("/")[:2]), len(ranks)))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One node, shared by all the tests of a worker. Tests that harm a node start their own."""
    from mq.testing import Cluster

    with Cluster(directory=tmp_path_factory.mktemp("cluster")) as shared:
        yield shared


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    """As `cluster`, with a key."""
    from mq.testing import Cluster

    with Cluster(directory=tmp_path_factory.mktemp("secured"), secure=True) as shared:
        yield shared


@pytest.fixture
def topic(request):
    """`topic()` gives a name that no other test uses. It does not create the topic."""
    stem = re.sub(r"[^A-Za-z0-9_]", "-", request.node.name)[:60]
    return lambda: f"{stem}-{uuid.uuid4().hex[:8]}"


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("etcd is not installed" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} tests were skipped because etcd is not installed (Debian: etcd-server).",
            yellow=True,
        )
