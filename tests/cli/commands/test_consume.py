import json
import signal
import time

import pytest

from mq import Admin, Producer

NINE_MS = 1_769_850_000_000


@pytest.fixture(scope="module")
def minutes(cluster):
    """Partition 0 has a0 to a5 and partition 1 has b0 to b3, a minute apart from 09:00 UTC."""
    with Admin(cluster.servers) as admin, Producer(cluster.servers) as producer:
        admin.create_topic("consume-minutes", 2)
        for partition, (letter, count) in enumerate([("a", 6), ("b", 4)]):
            for n in range(count):
                at = NINE_MS + n * 60_000
                producer.send("consume-minutes", f"{letter}{n}", partition=partition, timestamp=at)
    return "consume-minutes"


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("-p 0 -o 2 -n 3", "a2 a3 a4"),
        ("-o end -e", ""),
        ("-o 6 -e", ""),
        ("-o -5 --until -3", "a1 a2 b0"),
        ("-o @2026-01-31T09:01Z --until @2026-01-31T09:03Z", "a1 a2 b1 b2"),
        ("-o 3 --until 5 -e", "a3 a4 b3"),
        ("--until @2026-01-31T09:01Z -e", "a0 b0"),
        ("-o 3 --until @2999-01-01T00:00Z -e", "a3 a4 a5 b3"),
    ],
)
def test_it_reads_from_one_place_to_another(mq, minutes, flags, values):
    assert sorted(mq("consume", minutes, *flags.split()).lines) == values.split()


@pytest.mark.parametrize("flags", [[], ["-e"]])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_time_window_gives_the_records_in_it_wherever_they_lie(
    mq, cluster, new_topic, flags, compression
):
    name, now = new_topic(), time.time()
    minutes = [60, *[-5] * 10, -20, 0, -4, 60]
    with Producer(cluster.servers, compression=compression) as producer:
        for minute in minutes:
            producer.send(name, f"{minute:>99}", timestamp=int(1000 * (now + 60 * minute)))
    printed = mq("consume", name, "-o", "@-10m", "--until", "@-3m", *flags).lines
    assert list(map(int, printed)) == [*[-5] * 10, -4]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (f"-e -o {NINE_MS}", f"write @{NINE_MS}"),
        (f"-o {NINE_MS // 1000}", f"write @{NINE_MS}"),
        (f"--until {NINE_MS}", f"write @{NINE_MS}"),
        ("-e -o 7", "which is 6 at most"),
    ],
)
def test_an_offset_that_cannot_be_meant_is_refused(mq, minutes, flags, advice):
    assert advice in mq("consume", minutes, *flags.split()).refusal(2)


def test_a_pipe_gets_exact_bytes_and_a_terminal_gets_no_control_codes(mq, cluster, new_topic):
    name, value = new_topic(), "[red]\x1b[2J\x9b\r\n\u202eé\t".encode()
    with Producer(cluster.servers) as producer:
        producer.send(name, value, b"\xff")
    assert mq("consume", name, "-e", "-K", ":").out == b"\xff:" + value + b"\n"

    shown = mq.on_terminal("consume", name, "-e", "-K", ":")
    assert shown == (0, "\\xff:[red]\\x1b[2J\\x9b\\r\\n\\u202eé\t\n".encode())
    _, shown = mq.on_terminal("consume", name, "-e", "--json")
    assert shown.decode().rstrip("\n").isprintable()
    assert json.loads(shown)["value"] == value.decode()


def test_it_prints_each_record_as_it_comes_and_ends_quietly_on_ctrl_c(mq, cluster, new_topic):
    name = new_topic()
    with mq.start("consume", name) as process, Producer(cluster.servers) as producer:
        for value in (b"one", b"two"):
            producer.send(name, value)
            assert process.stdout.readline() == value + b"\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert not process.stderr.read().strip()


@pytest.mark.parametrize("count", [1, 1000], ids=["idle", "writing"])
def test_it_ends_quietly_when_its_reader_leaves(mq, cluster, new_topic, count):
    name = new_topic()
    with Producer(cluster.servers) as producer:
        producer.send_many(name, [b"x" * 1000] * count)
    with mq.start("consume", name) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_a_full_output_is_an_error(mq, minutes):
    with open("/dev/full", "wb") as full, mq.start("consume", minutes, stdout=full) as process:
        assert process.wait() == 1
        assert process.stderr.read() == b"Error: No space left on device.\n"
