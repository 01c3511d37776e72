"""Clients in whole programs: exits, forks, signals, and what is left behind."""

import gc
import signal
import threading

import psutil
import pytest

import mq
from tests.waiting import eventually

pytestmark = pytest.mark.transport("tcp", "shm")


def test_the_interpreter_flushes_as_it_exits(program, read):
    child = program("""
        producer = mq.Producer(linger=60)
        for number in range(1000):
            producer.send(T, str(number))
    """)
    assert (child.communicate()[0], child.returncode) == ("", 0)
    assert len(read(program.topic)) == 1000


def test_after_a_fork_unused_clients_work_and_used_ones_raise(program, read):
    child = program("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        used, unused, consumer = mq.Producer(linger=60), mq.Producer(), mq.Consumer(topics=T)
        used.send_many(T, ["a", "b", "c"]).result()
        next(consumer)
        used.send_many(T, ["d", "e"])
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            unused.send(T, "parent")
        else:
            for call in lambda: used.send(T, "x"), used.flush, lambda: next(consumer):
                try:
                    call()
                except mq.ClientClosed as error:
                    print("fork" in str(error), flush=True)
            used.close()
            unused.send(T, "child")
    """)
    assert (child.communicate()[0].split(), child.returncode) == (["True"] * 3, 0)
    values = sorted(record.value.decode() for record in read(program.topic))
    assert values == ["a", "b", "c", "child", "d", "e", "parent"]


@pytest.mark.parametrize("other_thread", [False, True])
def test_a_signal_at_any_moment_of_a_send_leaves_the_producer_whole(program, read, other_thread):
    child = program(f"""
        if {other_thread}:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        number = 0
        with mq.Producer() as producer:
            producer.send(T, "0").result()
            for attempt in range(300):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.0001 + attempt / 200_000)
                    while True:
                        number += 1
                        producer.send(T, str(number)).result()
                except KeyboardInterrupt:
                    pass
            producer.send(T, str(number + 1))
        print(number + 1)
    """)
    last = int(child.communicate()[0])
    numbers = [int(record.value) for record in read(program.topic)]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == last
    assert len(numbers) > last - 300


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_a_handler_that_stops_ends_a_wait(program, number):
    child = program("""
        with mq.Consumer(topics=T) as consumer:
            signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
            consumer.assignment()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            print("waiting", flush=True)
            list(consumer)
    """)
    assert child.stdout.readline() == "waiting\n"
    child.send_signal(number)
    child.communicate()
    assert child.returncode == (-signal.SIGINT if number == signal.SIGINT else 0)


def test_ctrl_c_ends_a_wait_though_another_thread_takes_the_signal(program):
    child = program("""
        with mq.Consumer(topics=T) as consumer:
            consumer.assignment()
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            list(consumer)
    """)
    child.communicate()
    assert child.returncode == -signal.SIGINT


def test_clients_that_are_closed_or_dropped_flush_and_leave_nothing(cluster, new_topic, read):
    def usage():
        return set(threading.enumerate()), psutil.Process().num_fds()

    name = new_topic()
    threads, descriptors = usage()
    for _ in range(3):
        mq.Producer(cluster.servers).send(name, b"x")
        mq.Consumer(cluster.servers, name).assignment()
        with mq.Admin(cluster.servers) as admin:
            admin.list_topics()
    gc.collect()
    eventually(lambda: usage()[0] <= threads and usage()[1] <= descriptors)
    assert len(read(name)) == 3
