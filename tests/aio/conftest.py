"""Runs each `async def` test in a loop of its own, which must report no stray error."""

import asyncio
import inspect
import os
import signal
from contextlib import contextmanager

import pytest

from tests.client.conftest import (
    admin,
    marked_transport,
    new_topic,
    producer,
    pytest_generate_tests,
    read,
)

__all__ = ["admin", "marked_transport", "new_topic", "producer", "pytest_generate_tests", "read"]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    strays = []
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(lambda _, context: strays.append(context))
        fixtures = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
        runner.run(test(**fixtures))
    assert not strays
    return True


@pytest.fixture
def frozen(cluster):
    """`with frozen():` the node answers nothing. Keep it brief, or its supervisor steps in."""

    @contextmanager
    def freeze():
        pids = [cluster.processes(1)[role] for role in ("router", "shard-0")]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    return freeze
