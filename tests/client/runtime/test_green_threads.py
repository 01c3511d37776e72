"""The blocking clients under gevent and eventlet."""

import signal

import pytest

pytestmark = pytest.mark.transport("tcp")

PATCHES = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "gevent-after-mq": "import mq; mq.Producer, mq.Consumer, mq.Admin; "
    "import gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import warnings; warnings.simplefilter('ignore'); "
    "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("library", PATCHES)
def test_green_threads_share_clients_and_run_while_others_wait(program, read, library, transport):
    code = f"""
        os.environ["MQ_TRANSPORT"] = {transport!r}
        assert T in mq.Admin().list_topics()
        producer, got, called, ticks = mq.Producer(), [], [], []

        def consume():
            with mq.Consumer(topics=T, group=T) as consumer:
                for record in consumer:
                    got.append(record)
                    if len(got) == 100:
                        break

        def produce():
            for _ in range(10):
                delivery = producer.send(T, b"")
                delivery.add_done_callback(called.append)
                delivery.result()

        # The consumer waits from the start, so it would stall those who are to end its wait.
        threads = [threading.Thread(target=work) for work in [consume] + [produce] * 10]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        producer.flush()

        # A loop of sends that never has to wait gives way too.
        threading.Timer(0.01, ticks.append, [True]).start()
        count = 0
        while not ticks:
            count += 1
            producer.send(T, b"")
        print(len(got), len(called), *producer.transports(), count)
    """
    child = program(code, first=PATCHES[library])
    *output, count = child.communicate()[0].split()
    assert (output, child.returncode) == (["100", "100", transport], 0), count
    assert len(read(program.topic)) == 100 + int(count)


def test_ctrl_c_reaches_the_main_green_thread_and_the_exit_flushes(program, read):
    code = """
        producer = mq.Producer()
        class Part:  # The profiler sees no compiled code, so this shows it a turn.
            def advance(self):
                return float("inf")
            def abort(self, error):
                pass
        producer._session.parts.append(Part())
        producer.send(T, b"").result()
        def strike(frame, event, argument):
            is_background = threading.current_thread().name == "mq-client"
            if frame.f_code.co_name == "advance" and is_background:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        sys.setprofile(strike)
        try:
            time.sleep(600)
        finally:
            producer.send_many(T, [b""] * 10)
    """
    child = program(code, first=PATCHES["gevent"])
    child.communicate()
    assert child.returncode == -signal.SIGINT
    assert len(read(program.topic)) == 11
