import os

from mq.log import ThreadWorkers


def test_helper_threads_do_not_follow_a_loop_that_is_pinned_later():
    cpus, found = os.sched_getaffinity(0), []
    workers = ThreadWorkers()
    os.sched_setaffinity(0, {min(cpus)})
    try:
        workers.submit(lambda: os.sched_getaffinity(0), lambda done: found.append(done.result()))
        workers.drain()
    finally:
        os.sched_setaffinity(0, cpus)
        workers.close()
    assert found == [cpus]
