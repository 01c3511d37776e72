"""What all three clients share: their loop, their end, and their likeness to the blocking ones."""

import asyncio
import inspect
import subprocess
import sys
import threading

import pytest

import mq
from tests.aio.tasks import bystander, numbers, until

pytestmark = pytest.mark.transport("tcp")

USES = {
    "Admin": lambda admin, name: admin.describe_topic(name),
    "Producer": lambda producer, name: producer.send(name, "0"),
    "Consumer": lambda consumer, name: anext(consumer),
}
NEVER_WAIT = {"batches", "stop", "stopped", "transaction", "transports"}


def make(kind, servers, name):
    return getattr(mq.aio, kind)(servers, *[name] * (kind == "Consumer"))


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


@pytest.fixture
def name(new_topic, producer):
    made = new_topic()
    producer.send_many(made, ["0"] * 5).result()
    return made


@pytest.mark.parametrize("kind", [*USES, "Transaction"])
def test_every_call_and_argument_of_the_blocking_client_is_mirrored(kind):
    blocking, mirror = getattr(mq, kind), getattr(mq.aio, kind)
    assert public(mirror) == public(blocking)
    assert kind == "Transaction" or arguments(mirror) == arguments(blocking)
    for name in public(blocking):
        call = getattr(mirror, name)
        assert inspect.iscoroutinefunction(call) == (name not in NEVER_WAIT), name
        if not isinstance(call, property):
            assert arguments(call) == arguments(getattr(blocking, name)), name


async def test_admin_calls_run_side_by_side_and_start_no_thread(cluster, topic):
    names, threads = [topic() for _ in range(3)], set(threading.enumerate())
    async with mq.aio.Admin(cluster.servers) as admin:
        await asyncio.gather(*(admin.create_topic(name, 2) for name in names))
        assert set(names) <= set(await admin.list_topics())
        with pytest.raises(mq.TopicExists):
            await admin.create_topic(names[0])
        assert set(threading.enumerate()) <= threads


@pytest.mark.transport("tcp", "shm")
async def test_the_loop_runs_while_a_client_connects_by_name(cluster, frozen):
    async with mq.aio.Admin(cluster.servers.replace("127.0.0.1", "localhost")) as admin:
        async with bystander() as rounds:
            with frozen():
                asking = asyncio.create_task(admin.describe_cluster())
                await until(lambda: len(rounds) > 100)
                assert not asking.done()
        assert (await asking).coordinator == 1


@pytest.mark.parametrize("kind", USES)
def test_use_from_another_loop_or_after_close_is_refused(cluster, name, kind):
    async def use():
        await USES[kind](client, name)

    client = make(kind, cluster.servers, name)
    with asyncio.Runner() as first:
        first.run(use())
        for attempt in use, client.close:
            with pytest.raises(mq.ClientClosed, match="event loop that first used it"):
                asyncio.run(attempt())
        first.run(use())
        first.run(client.close())
        first.run(client.close())
        with pytest.raises(mq.ClientClosed, match="is closed"):
            first.run(use())


@pytest.mark.parametrize("kind", USES)
async def test_forgetting_to_close_warns(cluster, name, kind):
    client = make(kind, cluster.servers, name)
    result = await USES[kind](client, name)
    with pytest.warns(ResourceWarning, match=f"mq.aio.{kind} was never closed"):
        del client
    if kind == "Producer":
        assert (await result).offset == 5


@pytest.mark.transport("tcp", "shm")
def test_records_that_outlive_their_loop_are_flushed_at_exit(cluster, new_topic, read):
    program = """
import asyncio, os, sys, mq
async def main():
    producer = mq.aio.Producer(sys.argv[1], linger=10)
    await producer.send_many(sys.argv[2], map(str, range(1000)))
asyncio.run(main())
if not os.fork():
    sys.exit()
os.wait()
"""
    name = new_topic()
    command = [
        sys.executable,
        "-W",
        "ignore:This process:DeprecationWarning",
        "-c",
        program,
        cluster.servers,
        name,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert (
        ended.stderr == "An mq.aio.Producer was never closed. Use `async with`, or await close().\n"
    )
    assert numbers(read(name)) == list(range(1000))


def test_blocking_clients_and_brokers_do_not_import_asyncio():
    program = """
import sys, mq, mq.router.process, mq.shard.process, mq.coordinator.process, mq.node
mq.Producer, mq.Consumer, mq.Admin
assert "asyncio" not in sys.modules
mq.aio.Producer
"""
    subprocess.run(
        [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", program], check=True
    )
