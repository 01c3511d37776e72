import time

import pytest

import mq
from mq.bench import Fault, Settings, Workload, run
from mq.bench.consuming import Rereading
from mq.bench.job import Job
from mq.bench.producing import Producing


def benchmark_topics(admin):
    return [name for name in admin.list_topics() if name.startswith("bench-")]


def test_every_message_is_counted_timed_and_checked_and_the_topic_is_removed(cluster):
    settings = Settings(
        workload=Workload.BOTH,
        servers=cluster.servers,
        duration_seconds=0.25,
        rate=8000,
        size_bytes=100,  # Each producer's share fits one burst, so none is dropped for being late.
        partitions=3,
        keys=50,
        producers=2,
        consumers=2,
        compression="lz4",
    )
    report = run(settings)
    assert report.produced.messages == report.consumed.messages == report.end_to_end.count == 2000
    assert (report.check.read_back, report.check.problems) == (2000 + 2 * 16, ())
    assert [process.name for process in report.usage.clients] == [
        *("producer 0", "producer 1", "consumer 0", "consumer 1")
    ]
    assert len(report.usage.brokers) == len(cluster.pids(1))
    with mq.Admin(cluster.servers) as admin:
        assert benchmark_topics(admin) == []


def test_a_record_that_the_benchmark_did_not_send_fails_the_check(cluster):
    settings = Settings(servers=cluster.servers, duration_seconds=1.5, rate=100)
    with mq.Admin(cluster.servers) as admin, mq.Producer(cluster.servers) as stranger:

        def intrude(status):
            for name in benchmark_topics(admin):
                stranger.send(name, b"?" * 1000).result()

        problems = run(settings, intrude).check.problems
    assert "151 messages were acknowledged, but the log has" in problems[0]
    assert "was never sent" in problems[1]


def test_consume_rereads_what_it_filled(cluster):
    settings = Settings(
        workload=Workload.CONSUME,
        servers=cluster.servers,
        duration_seconds=0.2,
        keep_bytes=100_000,
        partitions=2,
    )
    report = run(settings)
    assert report.check.stored == 101
    assert report.rereads.stored_bytes > 100_000
    assert report.rereads.passes == pytest.approx(report.consumed.messages / 101, abs=0.01)
    assert report.rereads.passes >= 1


def test_a_lead_in_is_counted_but_not_timed(cluster):
    load = {"rate": 100, "duration_seconds": 0.2, "untimed_seconds": 0.15}
    report = run(Settings(workload=Workload.BOTH, servers=cluster.servers, **load))
    assert (report.consumed.messages, report.end_to_end.count) == (20, 5)


def test_workers_that_wake_after_the_end_still_have_something_to_report(cluster, topic):
    settings = Settings(servers=cluster.servers, duration_seconds=1, rate=10, partitions=1)
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(name := topic())
    long_ago = time.monotonic() - 60
    produced = Producing(Job("producer", 0, settings, cluster.servers, None, name)).run(long_ago)
    consumed = Rereading(Job("consumer", 0, settings, cluster.servers, None, name)).run(long_ago)
    assert (produced.messages, consumed.messages) == (10, 10 + settings.warm_up_messages)


def test_a_temporary_cluster_outlives_its_leader_and_is_removed(tmp_path):
    settings = Settings(
        nodes=3, directory=str(tmp_path), fault=Fault.KILL_LEADER, duration_seconds=4, rate=250
    )
    report = run(settings)
    assert report.upheaval.leader_changes >= 1
    assert report.check.problems == ()
    assert not any(tmp_path.iterdir())


def test_it_refuses_to_start_without_the_disk_space(tmp_path):
    with pytest.raises(mq.DiskFull, match="Lower --keep"):
        run(Settings(keep_bytes=1 << 50, directory=str(tmp_path)))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"size_bytes": 7}, "between 8 and"),
        ({"config": {"Retention.Bytes": "-1"}}, "bound the disk"),
        ({"servers": "host", "nodes": 3}, "temporary cluster"),
        ({"fault": Fault.KILL_LEADER}, "3 nodes"),
        ({"rate": float("nan")}, "The rate"),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, reason):
    with pytest.raises(mq.InvalidConfig, match=reason):
        Settings(**fields)


def test_each_group_reads_every_message_over_the_path_that_was_asked_for(cluster):
    settings = Settings(
        workload=Workload.BOTH,
        servers=cluster.servers,
        duration_seconds=0.2,
        rate=500,
        group="after",
        groups=2,
        transport="tcp",
        read_back=False,
    )
    report = run(settings)
    assert (report.produced.messages, report.consumed.messages) == (100, 200)
    assert report.transports == ("tcp",)
    assert (report.check.read_back, report.check.problems) == (0, ())
