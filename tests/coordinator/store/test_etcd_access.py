"""An etcd that wants credentials, and the settings with which a node will use one at all."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

import mq
from mq.coordinator.store.contract import HEAD_KEY, PULSE_KEY, StoreRefused
from mq.node import load_config
from mq.testing import Cluster
from mq.transport.keys import Key, write_key
from tests.cli.running import Mq
from tests.coordinator.store.opening import open_at
from tests.etcd import Etcd
from tests.kafka.certificates import Authority, openssl
from tests.node.observing import create_topic
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("patient")

PASSWORD = "correct hörse"
QUICK_HASHES = ["--bcrypt-cost=4"]


def secret_file(path, content):
    path.touch(0o600)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def refusal(*arguments, **options):
    with closing(open_at(*arguments, **options)) as store, pytest.raises(StoreRefused) as raised:
        store.read("")
    assert PASSWORD not in str(raised.value)
    return str(raised.value)


def as_etcds(identity, folder):
    folder.mkdir(exist_ok=True)
    for file, name in zip(identity, ("ca.pem", "cert.pem", "key.pem"), strict=True):
        shutil.copy(file, folder / name)
    return folder


def test_a_node_that_waits_learns_that_etcds_certificate_lacks_client_auth(tmp_path):
    authority = Authority(tmp_path / "authority")
    client, tls = authority.issue("/O=mq"), as_etcds(authority.issue("/O=etcd"), tmp_path / "tls")
    files = dict(zip(("store_ca_file", "store_cert_file", "store_key_file"), client, strict=True))
    with Etcd(tmp_path, tls=tls) as etcd, Cluster(store=etcd.url, config=files) as cluster:
        cluster.kill(1)
        etcd.kill(0)
        openssl(
            *(
                "req",
                "-x509",
                "-key",
                tls / "key.pem",
                "-subj",
                "/O=etcd",
                "-out",
                tls / "cert.pem",
            ),
            *("-CA", authority.cert, "-CAkey", authority.cert.with_suffix(".key")),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "extendedKeyUsage=serverAuth"),
        )
        cluster.start(1, wait=False)
        eventually(lambda: "refused" in cluster.log(1))
        etcd.start(0)
        eventually(lambda: "etcd's own certificate lacks clientAuth" in cluster.log(1))


def test_a_cluster_runs_as_a_user_adds_no_idle_revisions_and_shows_no_password(tmp_path):
    file = secret_file(tmp_path / "password", f"{PASSWORD}\n")
    settings = {"store_user": "queue", "store_password_file": file, "log_level": "debug"}
    with Etcd(tmp_path, flags=QUICK_HASHES) as etcd:
        etcd.turn_on_users("queue", PASSWORD)
        with (
            Cluster(store=etcd.url, config=settings) as cluster,
            closing(open_at(etcd.url, user="queue", password_file=file)) as store,
        ):
            create_topic(cluster, "orders")
            pulses_by_revision = {}

            def renews_five_times_at_one_revision():
                pulses = pulses_by_revision.setdefault(etcd.revision(), set())
                pulses.add(store.read(HEAD_KEY).get(PULSE_KEY))
                return len(pulses) > 5

            eventually(renews_five_times_at_one_revision)
            flags = ("--store", etcd.url, "--store-user", "queue", "--store-password-file", file)
            checked = Mq("")("serve", "--check", *flags)
            moved = Mq("")(
                *("store", "migrate", "--yes", "--from", *flags[1:]),
                *("--to", f"sqlite:{tmp_path}/other.db"),
            )
            assert checked.code == 0, checked.err
            assert "A coordinator is running" in moved.err
            commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in cluster.pids(1)]
            assert "correct" not in repr([commands, cluster.log(1), checked, moved])


def test_each_mistake_with_users_is_named_and_a_password_can_change(tmp_path):
    authority = Authority(tmp_path / "authority")
    tls = as_etcds(authority.issue("/O=etcd"), tmp_path / "tls")
    client, named = authority.issue("/O=mq"), authority.issue("/CN=queue")
    right, wrong = secret_file(tmp_path / "a", f"{PASSWORD}\r\n"), secret_file(tmp_path / "b", "no")
    with (
        Etcd(tmp_path, tls=tls, flags=QUICK_HASHES) as etcd,
        closing(open_at(etcd.url, *client, "queue", right)) as store,
    ):
        assert store.swap({}, {"key": b"before etcd has users"})
        etcd.turn_on_users("queue", PASSWORD)
        assert store.swap({}, {"key": b"1"})
        assert "Set store_user" in refusal(etcd.url, *client)
        assert "no user 'queue' with the password" in refusal(etcd.url, *client, "queue", wrong)
        assert "prefix /other/" in refusal(f"{etcd.url}/other", *client, "queue", right)
        assert "without a CN" in refusal(etcd.url, *named, "queue", right)

        token = etcd.call(0, "auth/authenticate", name="root", password=PASSWORD)["token"]
        etcd.call(0, "auth/user/changepw", token, name="queue", password="new")
        right.write_text("new")
        assert store.swap({"key": b"1"}, {"key": b"2"})


def test_a_password_that_etcd_does_not_check_is_no_credential(etcd, tmp_path):
    file = secret_file(tmp_path / "password", PASSWORD)
    assert "checks no passwords" in refusal(etcd.url, user="queue", password_file=file)


@pytest.mark.parametrize(
    "content", ["", "two\nlines", b"\xff", "x" * 2000, PASSWORD.encode("utf-16-le")]
)
def test_a_file_that_is_not_one_password_is_refused(tmp_path, content):
    file = secret_file(tmp_path / "password", content)
    with pytest.raises(mq.InvalidConfig, match="the password alone"):
        open_at("etcd://127.0.0.1:1", user="queue", password_file=file)


def test_a_password_in_the_wrong_place_is_refused_and_not_repeated(tmp_path):
    (open_file := secret_file(tmp_path / "password", PASSWORD)).chmod(0o644)
    for user, file, advice in [
        ("queue", open_file, "chmod 600"),
        ("queue", PASSWORD, "the path of a file"),
        (f"queue:{PASSWORD}", open_file, "the name alone"),
    ]:
        flags = (
            "--store",
            "etcd://127.0.0.1:1",
            "--store-user",
            user,
            "--store-password-file",
            file,
        )
        line = Mq("")("serve", "--check", *flags).refusal(2)
        assert advice in line
        assert "correct" not in line


TLS = {"store_ca_file": "ca.pem"}
USER = {"store_user": "queue", "store_password_file": "password"}


@pytest.mark.parametrize(
    ("store", "settings", "lack"),
    [
        ("etcd://192.0.2.1", {}, "without TLS"),
        ("etcd://127.0.0.1,far.invalid", {}, "far.invalid:2379 without TLS"),
        ("etcd://far.invalid", USER, "without TLS"),
        ("etcd://far.invalid", TLS, "without credentials"),
        ("etcd://far.invalid", USER | {"key_file": None}, "in the clear"),
        ("etcd://far.invalid", USER | {"key_file": None, "insecure": True}, "in the clear"),
        ("etcd://far.invalid", TLS | USER, None),
        ("etcd://far.invalid", TLS | {"store_cert_file": "node.pem"}, None),
        ("etcd://far.invalid", {"store_insecure": True}, None),
        ("etcd://far.invalid", {"key_file": None}, None),
        ("etcd://localhost,[::1]", {}, None),
    ],
)
def test_a_cluster_with_a_key_needs_tls_and_credentials_for_a_remote_etcd(
    tmp_path, store, settings, lack
):
    """Only settings are read: nothing is looked up or connected to."""
    write_key(key_file := tmp_path / "cluster.key", Key.generate())
    flags = {"key_file": key_file, "store": store} | settings
    if lack:
        with pytest.raises(mq.InvalidConfig, match=lack):
            load_config(None, flags)
    else:
        assert load_config(None, flags).store
