"""Every orderly end of a process flushes its producers, or fails loudly."""

import re
import signal

import pytest

pytestmark = pytest.mark.transport("tcp")

SEND = """
def send(_=None):
    global producer
    producer = globals().get("producer") or mq.Producer()
    for _ in range(500):
        producer.send(T, b"", b"k")
"""

WORKER = """
import multiprocessing
{work}
if __name__ == "__main__":
    worker = multiprocessing.get_context({method!r}).Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""

LATE_THREAD = """
def work():
    threading.Thread(target=lambda: (threading.main_thread().join(), send())).start()
"""

ASYNC_SEND = """
import asyncio, logging
logging.getLogger("mq").setLevel("ERROR")
async def send_later():
    await mq.aio.Producer().send_many(T, [b""] * 500, [b"k"] * 500)
def work():
    asyncio.new_event_loop().run_until_complete(send_later())
"""

ENDS = {
    "main": "send()",
    "atexit": "atexit.register(send)",
    "atexit-before-the-producer": """
atexit.register(send)
producer = mq.Producer()
producer.flush()
mq.Admin().list_topics()
""",
    "atexit-that-closes": "send(); atexit.register(producer.close)",
    "atexit-without-threads": """
def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")
threading.Thread.start = refuse
atexit.register(send)
""",
    "thread": LATE_THREAD + "work()",
    "thread-that-closes": "threading.Thread(target=lambda: (send(), producer.close())).start()",
    "dropped": "send(); del producer",
    "sys.exit-in-with": """
with mq.Producer() as producer:
    send()
    sys.exit(0)
""",
    "os.fork": """
if not os.fork():
    send()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
""",
    **{
        method: WORKER.format(method=method, work="work = send")
        for method in ("fork", "forkserver", "spawn")
    },
    "thread-of-a-worker": WORKER.format(method="fork", work=LATE_THREAD),
    "event-loop": ASYNC_SEND + "work()",
    "event-loop-of-a-worker": WORKER.format(method="fork", work=ASYNC_SEND),
}

POOLS = {
    "terminated": "with context.Pool(2) as pool: pool.map(send, range(2))",
    "joined": "pool = context.Pool(1, maxtasksperchild=1); pool.map(send, range(2)); "
    "pool.close(); pool.join()",
    "executor": "with ProcessPoolExecutor(2, context) as pool: list(pool.map(send, range(2)))",
}


def in_a_pool(kind, method):
    return f"""
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    {POOLS[kind]}
"""


def ending(child):
    return child.communicate()[0], child.returncode


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.transport("shm")
def test_the_sends_are_stored(program, read, end):
    assert ending(program(SEND + ENDS[end])) == ("", 0)
    assert len(read(program.topic)) == 500


@pytest.mark.parametrize("end", ENDS)
def test_sends_that_fail_unread_fail_the_process(program, refusing, end):
    output, status = ending(program(f"T = {refusing!r}" + SEND + ENDS[end]))
    assert "500 sends failed" in output
    assert status == 1


@pytest.mark.parametrize(
    ("kind", "method"), [*((kind, "fork") for kind in POOLS), ("terminated", "spawn")]
)
def test_a_pools_workers_flush(program, read, kind, method):
    assert ending(program(SEND + in_a_pool(kind, method))) == ("", 0)
    assert len(read(program.topic)) == 1000


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.transport("shm")
def test_a_pools_workers_tell_of_every_failure(program, refusing, kind):
    output, _ = ending(program(f"T = {refusing!r}" + SEND + in_a_pool(kind, "fork")))
    counts = re.findall(r"([0-9,]+) sends failed", output)
    assert sum(int(count.replace(",", "")) for count in counts) == 1000


def test_a_terminated_worker_tells_of_failures_and_still_dies(program, refusing):
    child = program(f"""T = {refusing!r}{SEND}
import multiprocessing
def work():
    send()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
print(worker.exitcode)
""")
    output, _ = ending(child)
    assert "500 sends failed" in output
    assert int(output.split()[-1]) == -signal.SIGTERM


def test_an_error_that_was_read_fails_nothing(program, refusing):
    child = program(f"""
        import logging
        logging.disable()
        assert mq.Producer().send({refusing!r}, b"", b"k").exception()
        producer = mq.Producer()
        producer.send({refusing!r}, b"", b"k").add_done_callback(lambda done: done.exception())
    """)
    assert ending(child) == ("", 0)


def test_failing_keeps_the_programs_own_status_and_its_files(program, refusing, tmp_path):
    child = program(f"""
        unflushed = open({str(tmp_path / "file")!r}, "w")
        unflushed.write("kept")
        mq.Producer().send({refusing!r}, b"", b"k")
        sys.exit(7)
    """)
    assert ending(child)[1] == 7
    assert (tmp_path / "file").read_text() == "kept"


def test_a_send_after_the_interpreter_has_shut_down_is_loud(program):
    child = program("""
        class Late:
            def __del__(self, send=mq.Producer().send, topic=T):
                send(topic, b"")
        late = Late()
    """)
    output, status = ending(child)
    assert "after the interpreter had shut down" in output
    assert status == 1


@pytest.mark.transport("tcp", "shm")
def test_asyncio_run_returns_once_the_sends_are_stored(program, read):
    child = program("""
        import asyncio
        async def main():
            global producer
            producer = mq.aio.Producer()
            return await producer.send_many(T, [b""] * 500)
        assert asyncio.run(main()).done()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert ending(child) == ("", -signal.SIGKILL)
    assert len(read(program.topic)) == 500


@pytest.mark.parametrize("at_import", ["mq.Admin().list_topics()", "producer.send(T, b'')"])
def test_a_pools_worker_flushes_though_it_used_a_client_while_importing(
    program, refusing, at_import
):
    start = f"producer = mq.Producer()\n{at_import}\nT = {refusing!r}"
    output, _ = ending(program(start + SEND + in_a_pool("terminated", "spawn")))
    counts = re.findall(r"([0-9,]+) sends failed", output)
    assert sum(int(count.replace(",", "")) for count in counts) == 1000


def test_a_worker_keeps_a_sigterm_handler_that_native_code_has_set(program):
    work = """
def work():
    import faulthandler
    faulthandler.register(signal.SIGTERM, all_threads=False)
    mq.Producer().send(T, b"").result()
    signal.raise_signal(signal.SIGTERM)
"""
    output, status = ending(program(WORKER.format(method="fork", work=work)))
    assert " in work" in output
    assert status == 0


@pytest.mark.transport("shm")
def test_a_celery_worker_that_is_recycled_flushes(program, read):
    """Its pool, billiard, ends such a worker with a status of its own."""
    child = program(f"""{SEND}
if not os.fork():
    send()
    exec("os._exit(155)", {{"__name__": "billiard.pool", "os": os}})
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
""")
    assert ending(child) == ("", 155)
    assert len(read(program.topic)) == 500
