import os

from mq.log import LocalIoThreads
from mq.log.io.threads import IoPool


def test_io_threads_do_not_follow_a_loop_that_is_pinned_later():
    cpus, found = os.sched_getaffinity(0), []
    threads = LocalIoThreads()
    os.sched_setaffinity(0, {min(cpus)})
    try:
        threads.submit(lambda: os.sched_getaffinity(0), lambda done: found.append(done.result()))
        threads.drain()
    finally:
        os.sched_setaffinity(0, cpus)
        threads.close()
    assert found == [cpus]


def test_only_work_that_clients_wait_for_may_preempt_a_loop():
    threads, policies = LocalIoThreads(), {}
    for pool in IoPool:
        threads.submit(
            lambda pool=pool: policies.update({pool: os.sched_getscheduler(0)}),
            lambda _: None,
            pool,
        )
    threads.drain()
    threads.close()
    assert {pool for pool in IoPool if policies[pool] != os.SCHED_BATCH} == {
        IoPool.READ,
        IoPool.SYNC,
    }
