import os

import pytest

from mq import InvalidConfig, UnsupportedVersion
from mq.transport.keys import Key, read_cluster_key, read_key, write_key

KEY = Key.generate()


@pytest.fixture
def file(tmp_path):
    write_key(path := tmp_path / "some.key", KEY)
    return path


def test_a_key_file_is_its_owners_alone_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        write_key(tmp_path / "key", KEY)
    finally:
        os.umask(umask)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_a_key_file_is_never_overwritten(file):
    with pytest.raises(InvalidConfig, match="never overwritten"):
        write_key(file, Key.generate())
    assert read_key(file) == KEY


def test_a_file_that_every_user_can_read_is_refused_with_the_fix(file):
    file.chmod(0o640)
    assert read_key(file) == KEY
    file.chmod(0o644)
    with pytest.raises(InvalidConfig, match=f"chmod 600 {file}"):
        read_key(file)


def test_line_ends_and_a_byte_order_mark_change_nothing(file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_key(file) == KEY


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        ("version = 1", "version = 2", UnsupportedVersion, "version 2"),
        ("version = 1", "", InvalidConfig, "no version"),
        ('secret = "', "secret = ", InvalidConfig, "not TOML"),
        ("mq-secret-", "mq-secret-0", InvalidConfig, "`secret` is missing or damaged"),
        (f'public = "{KEY.public}', f'public = "{Key.generate().public}', InvalidConfig, "pair"),
        (KEY.public, f"mq-secret-{KEY.secret.hex()}", InvalidConfig, "not a public key"),
        ("#", "#" * 20_000, InvalidConfig, "too large"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_refused_without_being_quoted(file, old, new, error, cause):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(error, match=cause) as refusal:
        read_key(file)
    assert KEY.secret.hex() not in str(refusal.value)


def test_a_key_does_not_show_its_secret():
    assert "secret" not in repr(KEY)


def test_a_clients_key_cannot_run_a_node(tmp_path):
    write_key(tmp_path / "key", Key.generate(KEY.public))
    with pytest.raises(InvalidConfig, match="cannot run a node"):
        read_cluster_key(tmp_path / "key")


def test_a_new_key_file_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    write_key(tmp_path / "new.key", Key.generate())
    assert synced == [str(tmp_path / "new.key"), str(tmp_path)]
