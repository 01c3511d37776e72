import shutil

import pytest

from mq import InvalidConfig
from mq.transport.tls_files import server_context
from tests.kafka.certificates import Authority, Identity, openssl


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    return authority.issue("/CN=node"), authority.issue("/CN=another")


@pytest.fixture
def files(issued, tmp_path):
    return Identity(*(tmp_path / shutil.copy(file, tmp_path) for file in issued[0]))


def refusal(files):
    with pytest.raises(InvalidConfig) as raised:
        server_context(files.cert, files.key, files.ca)
    assert str(raised.value).isprintable()
    assert "BEGIN" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("which", Identity._fields)
def test_a_missing_or_foreign_file_is_named_with_its_setting(files, which):
    file = getattr(files, which)
    file.write_bytes(b"\x30\x82 not PEM")
    assert refusal(files).startswith(f"kafka_{which}_file: {file} holds no ")
    file.unlink()
    assert refusal(files).startswith(f"kafka_{which}_file: cannot read {file}")


def test_another_certificates_key_is_refused(files, issued):
    assert "is not the key of" in refusal(files._replace(key=issued[1].key))
    openssl("genpkey", "-algorithm", "ed25519", "-out", files.key)
    assert "is not the key of" in refusal(files)


def test_a_key_with_a_password_is_refused_and_none_is_asked_for(files, issued):
    openssl("pkey", "-in", issued[0].key, "-aes128", "-passout", "pass:word", "-out", files.key)
    assert "has a password" in refusal(files)


def test_a_key_that_all_can_read_and_an_authority_that_all_can_write_are_refused(files):
    files.key.chmod(0o644)
    assert f"chmod 600 {files.key}" in refusal(files)
    files.key.chmod(0o640)
    files.ca.chmod(0o666)
    assert f"chmod o-w {files.ca}" in refusal(files)


def test_one_file_from_windows_can_hold_certificate_and_key(files):
    assert "holds no private key" in refusal(files._replace(key=None))
    both = files.cert.read_text() + files.key.read_text()
    files.key.write_text(both, encoding="utf-8-sig", newline="\r\n")
    assert server_context(files.key, None, files.ca).cert_store_stats()["x509"] == 1
