from pathlib import Path

import pytest

from mq.transport.keys import read_key
from tests.cli.running import Mq


@pytest.fixture
def mq(secured):
    return Mq(secured.servers, MQ_CREDENTIALS=secured.credentials)


def test_a_key_is_made_allowed_given_rights_and_revoked(mq, secured, topic, tmp_path):
    name, own = topic(), ("--credentials", tmp_path / "ann.key")
    cluster_key = read_key(Path(secured.credentials)).public
    (public,) = mq("key", "new", own[1], "--cluster", cluster_key).lines
    assert public in mq("topic", "list", *own).refusal(1)

    assert mq("key", "allow", "ann", public, "--json").json()["keys"] == [public]
    assert mq("acl", "add", "ann", "Admin", "--topic", f"{name}*").code == 0
    assert mq("topic", "create", name, *own).code == 0
    assert mq("produce", name, *own, stdin=b"hello\n").code == 0
    assert mq("consume", name, "-e", *own).lines == ["hello"]
    assert mq("key", "whoami", *own).lines[1].split() == ["ann", "admin", "topic", f"{name}*"]

    assert "--yes" in mq("key", "revoke", "ann").refusal(2)
    assert mq("key", "revoke", "ann", "--yes").code == 0
    assert ["ann", "1", "-"] in [line.split()[:3] for line in mq("key", "list").lines]


def test_certificates_are_revoked_up_to_a_past_time_and_never_let_back(mq):
    revoke = ("key", "revoke-certificates", "cleo", "--yes")
    assert "no key and no rule" in mq(*revoke).refusal(2)
    assert mq("acl", "add", "cleo", "read", "--topic", "orders").code == 0
    assert "after the coordinator's" in mq(*revoke, "--before", "@2999-01-01").refusal(2)
    assert mq(*revoke, "--before", "@2020-02-02T00:00Z").code == 0
    assert mq(*revoke, "--before", "@2019-01-01").code == 0
    rows = [line.split() for line in mq("key", "list").lines]
    assert ["cleo", "1", "-", "2020-02-02T00:00:00Z"] in rows


def test_a_secret_given_as_a_public_key_is_refused_and_not_repeated(mq, secured):
    secret = read_key(Path(secured.credentials)).secret.hex()
    refusal = mq("key", "allow", "ann", f"mq-secret-{secret}").refusal(2)
    assert "secret half" in refusal
    assert secret not in refusal


def test_removing_a_rule_that_is_not_there_is_an_error(mq):
    refusal = mq("acl", "remove", "bob", "read", "--topic", "orders", "--yes").refusal(2)
    assert "no rule for read on topic 'orders'" in refusal
