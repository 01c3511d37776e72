"""The user's code, where it could deadlock with the SDK: callbacks, logs, finalizers, signals."""

import logging
import socket
import subprocess
import threading
import time
import weakref

import pytest

import mq
from mq.client.runtime import callback_thread
from mq.client.runtime.signals import uninterrupted
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


@pytest.fixture
def impatient(monkeypatch):
    """Its tests hold a callback up for good, so there is no need to wait long for it."""
    monkeypatch.setattr(callback_thread, "STUCK_SECONDS", 0.1)


def test_a_callback_may_need_a_lock_that_is_held_around_flush_and_close(
    cluster, new_topic, impatient, caplog
):
    name, lock, called = new_topic(), threading.Lock(), []

    def note(delivery):
        if threading.current_thread() is not threading.main_thread():
            called.append("waiting")
            with lock:
                called.append("done")

    producer = mq.Producer(cluster.servers)
    with lock:
        eventually(lambda: producer.send(name, b"").add_done_callback(note) or called)
        producer.send(name, b"").result()
        producer.send(name, b"")
        producer.flush()
        producer.close()
        assert called == ["waiting"]
    eventually(lambda: "done" in called and "stopped waiting" in caplog.text)


def test_a_log_handler_may_need_one_too(cluster, refusing, impatient):
    lock, lines = threading.Lock(), []

    class Locking(logging.Handler):
        def emit(self, record):
            with lock:
                lines.append(record.getMessage())

    logging.getLogger("mq").addHandler(handler := Locking())
    try:
        with lock, mq.Producer(cluster.servers, acks=0) as producer:
            producer.send(refusing, b"", b"k")
            producer.flush()
        eventually(lambda: any("acks=0 failed" in line for line in lines))
    finally:
        logging.getLogger("mq").removeHandler(handler)


def test_a_serializer_may_send_and_flush(cluster, new_topic, read):
    name = new_topic()

    def serialize(value):
        if value == "outer":
            producer.send(name, "inner")
            producer.flush()
        return value

    with mq.Producer(cluster.servers, serializer=serialize) as producer:
        producer.send(name, "outer")
    assert [record.value for record in read(name)] == [b"inner", b"outer"]


def test_a_program_that_a_callback_starts_takes_signals(producer, new_topic):
    name, masks = new_topic(), []

    def look(_):
        if threading.current_thread() is not threading.main_thread():
            masks.append(subprocess.check_output(["grep", "SigBlk", "/proc/self/status"]))

    eventually(lambda: producer.send(name, b"").add_done_callback(look) or masks)
    assert int(masks[0].split()[1], 16) == 0


def test_a_finalizer_may_send_whenever_the_collector_runs(program, read):
    child = program("""
        import faulthandler, gc
        faulthandler.dump_traceback_later(60, exit=True)
        producer, left = mq.Producer(), list(range(300))
        class Garbage:
            def __init__(self):
                self.cycle = self
            def __del__(self):
                if left:
                    producer.send(T, str(left.pop())).result()
                    Garbage()
        producer.send(T, "first").result()
        gc.set_threshold(5)
        Garbage()
        while left:
            litter = []  # A flush alone leaves nothing that would start the collector.
            litter.append(litter)
            producer.flush()
        print(gc.isenabled())
        producer.close()
        print(gc.get_threshold()[0])
    """)
    assert (child.communicate()[0].split(), child.returncode) == (["True", "5"], 0)
    assert len(read(program.topic)) == 301


def test_a_finalizer_that_holds_up_the_clients_thread_stops_no_caller(program, read):
    child = program("""
        import faulthandler, gc
        faulthandler.dump_traceback_later(60, exit=True)
        producer, lock, struck = mq.Producer(), threading.Lock(), threading.Event()
        class Garbage:
            def __init__(self):
                self.cycle = self
            def __del__(self):
                if threading.current_thread().name != "mq-client":
                    Garbage()
                else:
                    struck.set()
                    with lock:
                        pass
        def collect_between_turns(frame, event, argument):  # An idle thread allocates too little.
            if frame.f_code.co_name == "_serve":
                if lock.locked():
                    gc.collect()
                return collect_between_turns
        threading.settrace(collect_between_turns)
        producer.send(T, "first").result()
        with lock:
            Garbage()
            struck.wait()
            producer.send(T, "second").result()
            producer.send(T, "third")
            producer.close()
    """)
    assert (child.communicate()[0], child.returncode) == ("", 0)
    assert len(read(program.topic)) == 3


def test_garbage_is_collected_though_turns_overlap_for_ever():
    class Garbage:
        def __init__(self):
            self.cycle = self

    def is_collected():
        for _ in range(1000):
            Garbage()
        uninterrupted(lambda: None)
        return first() is None

    begun, over = threading.Event(), threading.Event()
    thread = threading.Thread(target=uninterrupted, args=[lambda: (begun.set(), over.wait())])
    thread.start()
    try:
        begun.wait()
        first = weakref.ref(Garbage())
        assert any(is_collected() for _ in range(1000))
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize("function", ["advance", "_wait", "_start"])
@pytest.mark.transport("tcp", "shm")
def test_a_signal_handler_may_send_and_close_during_result(program, read, function):
    """The signal comes as if a thread of native code had taken it, at each of three moments."""
    child = program(f"""
        import _thread, faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        def leave(*_):
            producer.send(T, "last")
            producer.close()
            sys.exit(0)
        def strike(frame, event, argument):
            if event == "call" and frame.f_code.co_name == {function!r} and armed:
                armed.clear()
                _thread.interrupt_main(signal.SIGTERM)
        signal.signal(signal.SIGTERM, leave)
        producer, armed = mq.Producer(), []
        class Part:  # The profiler sees no compiled code, so this shows it a turn.
            def advance(self):
                return float("inf")
            def abort(self, error):
                pass
        producer._session.parts.append(Part())
        threading.setprofile(strike)
        sys.setprofile(strike)
        if {function != "_start"}:
            producer.send(T, "first").result()
        armed.append(True)
        while True:
            producer.send(T, "more").result()
    """)
    assert (child.communicate()[0], child.returncode) == ("", 0)
    assert read(program.topic)[-1].value == b"last"


def in_background(producer, name, callback):
    """Have the callback begin on the producer's thread, and not at once on this one."""
    begun = threading.Event()

    def begin(_):
        if threading.current_thread() is not threading.main_thread() and not begun.is_set():
            begun.set()
            callback()

    eventually(lambda: producer.send(name, b"").add_done_callback(begin) or begun.is_set())


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_callback_that_is_only_slow_is_waited_for(cluster, new_topic, monkeypatch, call):
    monkeypatch.setattr(callback_thread, "STUCK_SECONDS", 0.3)
    called = []
    with mq.Producer(cluster.servers) as producer:
        in_background(producer, new_topic(), lambda: called.append(time.sleep(1)))
        getattr(producer, call)()
        assert called


@pytest.mark.parametrize("call", ["flush(0.1)", "flush", "close"])
def test_a_wait_for_callbacks_that_runs_out_raises(cluster, new_topic, monkeypatch, call):
    if call != "flush(0.1)":
        monkeypatch.setattr(callback_thread, "LONGEST_SECONDS", 0.1, raising=False)
    here, there = socket.socketpair()
    with there, mq.Producer(cluster.servers) as producer, here:
        name = new_topic()
        in_background(producer, name, lambda: there.recv(1))
        producer.send(name, b"").result()
        with pytest.raises(mq.TimedOut, match="callback"):
            producer.flush(0.1) if call == "flush(0.1)" else getattr(producer, call)()
        monkeypatch.undo()
