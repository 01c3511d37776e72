import pytest

from tests.cli.running import Mq


def test_check_gives_each_value_with_its_source_and_starts_nothing(tmp_path):
    file = tmp_path / "mq.toml"
    file.write_text('data_dir = "data"\nshards = 1\nrack = "a"\nhot_tail = 1073741824')
    mq = Mq("", MQ_SHARDS="2", MQ_RACK="b")
    rows = mq("serve", "--config", file, "--rack", "c", "--check", "--json").json()
    found = {row["setting"]: (row["value"], row["source"]) for row in rows}
    assert found["hot_tail"] == ("1GiB", str(file))
    assert found["shards"] == ("2", "MQ_SHARDS")
    assert found["rack"] == ("c", "--rack")
    assert found["standalone"] == ("true", "default")
    assert found["store"] == (f"sqlite:{tmp_path}/data/store.db", "default")
    assert list(tmp_path.iterdir()) == [file]


def test_what_the_terminal_cannot_encode_is_escaped():
    lines = Mq("", PYTHONIOENCODING="ascii")("serve", "--check", "--rack", "zürich").lines
    assert ["rack", "z\\xfcrich", "--rack"] in map(str.split, lines)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--peer-port", 7649, "--shards", 2], "need the ports 7649 to 7651"),
        (["--store", "etcd://a", "--store-ca-file", "absent.pem"], "store_ca_file: cannot read"),
    ],
)
def test_check_refuses_what_a_start_would(flags, words):
    assert words in Mq("")("serve", "--check", *flags).refusal(2)
