import os
import re
import sys
from pathlib import Path

import pytest

from mq.node import SETTINGS, NodeConfig, load_config
from mq.protocol.errors import InvalidConfig

CLEAN = 'listen = "127.0.0.1:9000"\nnode_id = 2\nhot_tail = "1GiB"\ncpus = "0-1"\n'


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("MQ_")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "mq.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "mq.toml", flags)

    return load


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("MQ_SHARDS", "2")
    monkeypatch.setenv("MQ_NODE_ID", "2")
    monkeypatch.setenv("MQ_RACK", "")
    config = load('rack = "a"\nshards = 1\nnode_id = 1', node_id=3, shards=None)
    assert config == NodeConfig(rack="a", shards=2, node_id=3)


def test_paths_in_a_file_begin_at_its_folder_and_flags_at_the_working_folder(load, tmp_path):
    config = load('data_dir = "data"\nstore = "sqlite:meta.db"')
    assert config.data_dir == tmp_path / "data"
    assert str(config.store) == f"sqlite:{tmp_path}/meta.db"
    assert load("# nothing", data_dir="data").data_dir == Path("data")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'Listen = " 127.0.0.1:9000 "\n\n# mine\nNODE-ID = "2"\nhot_tail = "1 gib"\ncpus = [1, 0]',
    ],
)
def test_a_file_means_the_same_however_it_was_typed_or_saved(load, text):
    assert load(text) == load(CLEAN) != NodeConfig()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("etcd://a,B:1, [::1]", "etcd://a:2379,b:1,[::1]:2379/mq"),
        ("ETCD://a:1/Prod/", "etcd://a:1/Prod"),
        ("sqlite:///var/mq.db", "sqlite:/var/mq.db"),
    ],
)
def test_store_locations(given, meant):
    assert str(load_config(None, {"store": given}).store) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shard = 2", "mq.toml: There is no setting 'shard'. Did you mean 'shards'?"),
        ("zzz = 2", "The settings are data_dir, listen"),
        ("[node]\nshards = 2", "no sections"),
        ("node_id = 1\nnode-id = 2", "node_id is set twice"),
        ("listen = localhost:7650", 'in quotes, as in listen = "HOST:PORT"'),
        ("listen = \u201clocalhost\u201d", "Retype the LEFT DOUBLE QUOTATION MARK"),
        ("# a\r\nshards =\u00a02", "Retype the NO-BREAK SPACE"),
        ("```toml\nshards = 2\n```", "Remove the ``` lines"),
        ("shards = 1\nshards = 2", "Write each setting once"),
        ("\n", "is empty. Put settings in it"),
        ('rack = ""', "rack: it is empty"),
        ('store = "etcd://me:secret@a"', "store: a store's address takes no user or password"),
        ("shards = " + "[" * 5000, "is not TOML"),
        ("shards = 0x" + "f" * 5000, "shards: "),
        ("#" * 70_000, "is over 64KiB"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("shards = 0", "shards: '0' is not between 1 and 256"),
        ("rack = true", "rack: 'True' is not a number or one line of text"),
        ('rack = "a\\u001b[2J"', r"'a\x1b[2J'"),
        ("replica_lag = 5", "replica_lag: '5' is not between 500ms and 1h"),
        ('hot_tail = "lots"', "hot_tail: 'lots' is not a size"),
        ('cpus = "3-1"', "cpus: '3-1' is not a list of CPUs"),
        ("listen = 7650", "Write 127.0.0.1:7650"),
        ('listen = "0.0.0.0:7650"', "Set advertise"),
        ('listen = "[::]"\nadvertise = "0.0.0.0"', "advertise: nobody can connect"),
        ('store = "http://a:2379"', "store: 'http://a:2379' is not a store"),
        ('store = "sqlite:~nobody-at-all/x"\nshards = 0', "shards: "),
        ('store_ca_file = "ca.pem"', "TLS files are for etcd"),
        ('store = "etcd://a"\nstore_key_file = "k"', "without store_cert_file"),
        ('log_level = "loud"', "not one of debug, info"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_gets_one_line_that_names_it(load, text, message):
    with pytest.raises(InvalidConfig, match=re.escape(message)) as raised:
        load(text)
    assert str(raised.value).isprintable()


def test_a_name_that_looks_like_a_number_is_kept_as_typed(load):
    assert load("rack = 1.10").rack == "1.10"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("MQ_SHARDS", "many")
    with pytest.raises(InvalidConfig, match="MQ_SHARDS: shards: 'many' is not"):
        load_config(None, {})


def test_a_switch_takes_the_usual_words_and_can_be_turned_off_again(load, monkeypatch):
    assert load("insecure = true").insecure is load('insecure = "Yes"').insecure is True
    assert load("insecure = true", insecure=False).insecure is False
    monkeypatch.setenv("MQ_INSECURE", "0")
    assert load("insecure = true").insecure is False
    with pytest.raises(InvalidConfig, match="'maybe' is not true or false"):
        load('insecure = "maybe"')


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidConfig, match=r"Cannot read .*absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml", {})


def test_a_misspelt_variable_is_refused_and_those_of_other_programs_are_not(monkeypatch):
    for variable in ("MQ_SERVERS", "MQ_TRANSPORT", "MQ_PORT", "MQ_SERVICE_HOST", "MQ_COMMAND"):
        monkeypatch.setenv(variable, "x")
    assert load_config(None, {}) == NodeConfig()
    monkeypatch.setenv("MQ_DATADIR", "x")
    with pytest.raises(InvalidConfig, match=r"'MQ_DATADIR'\. Did you mean 'MQ_DATA_DIR'"):
        load_config(None, {})


def test_the_manual_lists_every_setting_and_its_example_loads(load):
    manual = (Path(__file__).parents[2] / "docs/operations/configuration.md").read_text()
    table = manual.split("## Settings")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(SETTINGS)
    assert load(manual.split("```toml")[1].split("```")[0]).node_id == 2


@pytest.mark.parametrize("setting", ["key_file", "store_key_file"])
def test_a_key_given_in_place_of_its_path_is_not_repeated(setting):
    with pytest.raises(InvalidConfig, match="not what it holds") as raised:
        load_config(None, {setting: "-----BEGIN PRIVATE KEY-----\nhush\n"})
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ({"kafka_listen": "localhost"}, "localhost:9092"),
        ({"kafka_listen": "0.0.0.0:9000", "advertise": "mq1:7000"}, "mq1:9000"),
        ({"kafka_listen": "10.0.0.1", "listen": "10.0.0.1", "advertise": "mq1"}, "mq1:9092"),
        ({"kafka_listen": "10.0.0.2", "listen": "10.0.0.1", "advertise": "mq1"}, "10.0.0.2:9092"),
        ({"kafka_listen": "0.0.0.0:9000", "kafka_advertise": "outside"}, "outside:9000"),
        ({"kafka_listen": "0.0.0.0", "kafka_advertise": "outside:19092"}, "outside:19092"),
    ],
)
def test_kafka_clients_are_told_an_address_that_they_can_reach(flags, told):
    assert str(load_config(None, flags | {"insecure": True}).kafka_address) == told


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ({"kafka_listen": "0.0.0.0", "insecure": True}, "Set kafka_advertise"),
        ({"kafka_listen": "10.0.0.1"}, "pass --insecure"),
        ({"kafka_advertise": "mq1"}, "without kafka_listen"),
    ],
)
def test_a_kafka_listener_that_is_unreachable_or_open_to_all_is_refused(flags, fix):
    with pytest.raises(InvalidConfig, match=fix):
        load_config(None, flags)


def test_only_the_kafka_listener_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kio", None)
    assert load_config(None, {}).kafka_address is None
    monkeypatch.setattr(sys, "executable", "/opt/my mq/bin/python")
    command = "'/opt/my mq/bin/python' -m pip install 'mq[kafka]'"
    with pytest.raises(InvalidConfig, match=re.escape(command)):
        load_config(None, {"kafka_listen": "127.0.0.1"})
