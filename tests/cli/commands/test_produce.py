import signal

import pytest

from mq import Producer
from tests.waiting import eventually


def test_a_file_saved_on_windows_gives_the_records_of_a_clean_one(
    mq, new_topic, records_of, tmp_path
):
    name, file = new_topic(), tmp_path / "saved.txt"
    file.write_bytes(b"\xef\xbb\xbfk1\tone\tmore\r\n\r\n  \r\n\t \xff\r\nk3\t")
    result = mq("produce", name, file, "-K", "\\t", "-H", "from=a=b", "-z", "LZ4")
    assert (result.code, result.out, result.err) == (0, b"", f"Wrote 3 records to {name}.\n")
    records = records_of(name)
    assert [(r.key, r.value) for r in records] == [
        (b"k1", b"one\tmore"),
        (b"", b" \xff"),
        (b"k3", b""),
    ]
    assert records[0].headers == [("from", b"a=b")]


def test_a_line_with_only_the_separator_is_an_empty_row(mq, new_topic, records_of):
    name = new_topic()
    result = mq("produce", name, "-K", ",", stdin=b"k,v\r\n,\r\n,,\r\n")
    assert (result.code, result.err) == (0, f"Wrote 2 records to {name}.\n")
    assert [(r.key, r.value) for r in records_of(name)] == [(b"k", b"v"), (b"", b",")]


def test_a_line_goes_at_once_and_ctrl_c_says_how_many_went(mq, new_topic, records_of):
    name = new_topic()
    with mq.start("produce", name, "-k", "key") as process:
        process.stdin.write(b"typed\nhalf a li")
        eventually(lambda: records_of(name))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read().decode() == f"Wrote 1 record to {name}.\n"
    assert [(record.key, record.value) for record in records_of(name)] == [(b"key", b"typed")]


@pytest.mark.parametrize(
    ("flags", "good", "bad", "reason"),
    [
        ([], b"fine", b"x" * 101, "max.message.bytes"),
        (["-K", ":"], b"k:v", b"k;v", "has no ':'"),
        (["--json"], b'{"value": "v"}', b'{"id": 7}', "without it, each line is sent as it is"),
    ],
)
def test_a_bad_line_is_named_and_those_before_it_are_written(
    mq, new_topic, records_of, flags, good, bad, reason
):
    name = new_topic(config={"max.message.bytes": 100})
    line = mq("produce", name, *flags, stdin=b"\n".join([good, b"", good, bad, good])).refusal(1)
    assert "Line 4 " in line
    assert reason in line
    assert "Written so far: 2 records" in line
    assert len(records_of(name)) == 2


def test_a_failed_write_ends_the_command_while_stdin_stays_open(mq, admin, new_topic, records_of):
    name = new_topic()
    with mq.start("produce", name) as process:
        process.stdin.write(b"first\n")
        eventually(lambda: records_of(name))
        admin.delete_topic(name)
        process.stdin.write(b"second\n")
        assert process.wait() == 1
        assert b"Written so far: 1 record" in process.stderr.read()


def test_json_copies_any_record_exactly(mq, cluster, new_topic, records_of):
    source, copy = new_topic(2), new_topic(2, {"max.message.bytes": 1000})
    with Producer(cluster.servers) as producer:
        producer.send(source, None, b"", partition=1, timestamp=0)
        producer.send(source, b"", None, partition=1)
        producer.send(source, b"\x01" * 1000, partition=0)
        producer.send(source, '{"base64": "AA=="}\r\n\u2028é', b"\xff\xfe", partition=0)
        headers = [("twice", b"\x80"), ("twice", None), ("", b""), ("é\n", b"text")]
        producer.send(source, bytes(range(256)), b"\xed\xa0\x80", headers=headers, partition=1)

    printed = mq("consume", source, "-e", "--json").out
    assert mq("produce", copy, "--json", "--keep-partitions", stdin=printed).code == 0

    def contents(name):
        return {
            (r.partition, r.offset): (r.timestamp, r.key, r.value, r.headers)
            for r in records_of(name)
        }

    assert len(contents(source)) == 5
    assert contents(copy) == contents(source)


def test_json_that_is_no_string_is_sent_as_it_was_written(mq, new_topic, records_of):
    name = new_topic()
    values = [
        b'{"b": 1.50,  "a": [1e3, "\\u00e9"]}',
        b"[ ]",
        b"true",
        b'{"base64": "AA==", "n": 1}',
    ]
    lines = [b'{"key": 17, "value": %b }\n' % value for value in values]
    assert mq("produce", name, "--json", stdin=b"".join(lines)).code == 0
    assert [(r.key, r.value) for r in records_of(name)] == [(b"17", value) for value in values]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"value": "v", "timestamp": 1798538400}', "seconds"),
        (b'{"value": {"base64": "?"}}', "base64"),
        (b'{"value": ' + b"[" * 100_000, "not a record"),
    ],
    ids=["seconds", "base64", "nested"],
)
def test_a_line_that_cannot_be_meant_is_refused_by_number(mq, new_topic, records_of, line, cause):
    name = new_topic()
    refusal = mq("produce", name, "--json", stdin=b'{"value": "v"}\n' + line).refusal(1)
    assert "Line 2 " in refusal
    assert cause in refusal
    assert len(records_of(name)) == 1
