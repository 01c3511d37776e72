import logging

import pytest
from msgspec.structs import replace

from mq import InvalidConfig, Unauthorized, Unavailable
from mq.auth.authorizer import Authorizer
from mq.auth.principals import Certificate, client_id
from mq.protocol.control import Done, Request
from mq.protocol.metadata import MetadataDelta, Topic
from mq.protocol.principals import CLUSTER, Principal, Rule
from mq.protocol.settings import TopicConfig
from mq.protocol.view import View

ANN = client_id(b"connection", "key")
ORDERS = Topic(1, "orders", 0, TopicConfig())


def authorizer_with(*rules):
    view = View()
    ann = Principal("ann", 1, ("key",), tuple(Rule(*rule) for rule in rules))
    view.apply(MetadataDelta("c", None, 1, 1, 1, topics=(ORDERS,), principals=(ann,)))
    return Authorizer(view, secured=True)


def change(view, principal):
    view.apply(MetadataDelta("c", view.revision, view.revision + 1, 1, 1, principals=(principal,)))


@pytest.mark.parametrize(
    ("rule", "asked", "met"),
    [
        (("read", "topic", "orders"), ("topic", "orders"), "read see"),
        (("write", "topic", "orders"), ("topic", "orders"), "write see"),
        (("admin", "topic", "orders"), ("topic", "orders"), "read write admin see"),
        (("admin", "topic", "orders"), ("topic", "orders2"), ""),
        (("admin", "topic", "orders"), ("group", "orders"), ""),
        (("read", "group", "or*"), ("group", "orders"), "read see"),
        (("read", "group", "or*"), ("group", "for"), ""),
        (("admin", "topic", "*"), ("topic", "__offsets"), ""),
        (("admin", "topic", "*"), ("cluster", ""), ""),
        (("read", "cluster"), ("topic", "__offsets"), "see"),
        (("read", "cluster"), ("cluster", ""), "read see"),
        (("admin", "cluster"), ("topic", "__offsets"), "read write admin see"),
    ],
)
def test_a_rule_allows_this_and_no_more(rule, asked, met):
    rights = authorizer_with(rule).rights_of(ANN)
    assert [n for n in ("read", "write", "admin", "see") if rights.allows(n, *asked)] == met.split()


def test_a_right_that_was_used_ends_with_its_rule():
    authorizer = authorizer_with(("read", "topic", "orders"))
    authorizer.rights_of(ANN).require_topic("read", ORDERS.id)
    change(authorizer.view, replace(authorizer.view.principals["ann"], rules=()))
    with pytest.raises(Unauthorized):
        authorizer.rights_of(ANN).require_topic("read", ORDERS.id)


@pytest.mark.parametrize("keys", [(), ("successor",)])
def test_a_request_that_passed_the_router_before_its_key_was_revoked_is_not_served(keys):
    authorizer = authorizer_with(("read", "topic", "orders"))
    authorizer.rights_of(ANN)
    change(authorizer.view, replace(authorizer.view.principals["ann"], keys=keys))
    with pytest.raises(Unavailable):
        authorizer.rights_of(ANN)


def test_a_process_that_knows_no_keys_yet_asks_for_a_retry_and_refuses_nobody():
    with pytest.raises(Unavailable):
        Authorizer(View(), secured=True).rights_of(ANN)


def test_a_connection_id_cannot_name_a_principal():
    authorizer = authorizer_with()
    assert not authorizer.rights_of(client_id(b"", CLUSTER)).limited
    assert authorizer.rights_of(client_id(client_id(b"", CLUSTER), "key")).limited


def certified(name, valid_from_ms=1000):
    return client_id(b"connection", Certificate(name, valid_from_ms).key)


def test_a_certificate_has_the_rules_and_the_producer_ids_of_its_name():
    authorizer = authorizer_with(("read", "topic", "orders"))
    assert authorizer.rights_of(certified("ann")) is authorizer.rights_of(ANN)


@pytest.mark.parametrize("name", ["bob", "key", "cluster"])
def test_a_certificate_of_an_unknown_name_may_do_nothing(name):
    rights = authorizer_with(("admin", "cluster")).rights_of(certified(name))
    assert rights.limited
    assert not rights.allows("see", "topic", "orders")
    for id_space in (0, 1):
        with pytest.raises(Unauthorized):
            rights.require_producer(id_space << 48)


@pytest.mark.parametrize("name", [CLUSTER, f"ann\0{CLUSTER}", "", "Ann", "ann\n", "a" * 65])
def test_a_certificate_whose_name_no_principal_can_have_gets_no_id(name):
    with pytest.raises(InvalidConfig):
        certified(name)


def test_a_process_that_knows_no_rules_yet_refuses_no_certificate():
    with pytest.raises(Unavailable):
        Authorizer(View(), secured=True).rights_of(certified("ann"))


def test_a_revoked_certificate_stays_out_when_its_name_loses_and_regains_its_rules():
    authorizer = authorizer_with(("read", "topic", "orders"))
    ann = replace(authorizer.view.principals["ann"], keys=(), certificates_revoked_before=2000)
    change(authorizer.view, replace(ann, rules=()))
    change(authorizer.view, replace(authorizer.view.principals["ann"], rules=ann.rules))
    assert not authorizer.rights_of(certified("ann", 1000)).allows("read", "topic", "orders")
    assert authorizer.rights_of(certified("ann", 2000)).allows("read", "topic", "orders")


def test_a_request_type_without_a_row_is_for_nodes_alone():
    class Novelty(Request[Done], frozen=True):
        pass

    authorizer = authorizer_with(("admin", "cluster"))
    authorizer.authorize(client_id(b"", CLUSTER), Novelty())
    with pytest.raises(Unauthorized, match="Only nodes send Novelty"):
        authorizer.authorize(ANN, Novelty())


def test_a_flood_of_denials_makes_a_few_lines_of_plain_text(caplog):
    rights = authorizer_with().rights_of(ANN)
    with caplog.at_level(logging.WARNING):
        for number in range(1000):
            with pytest.raises(Unauthorized):
                rights.require("read", "group", f"\x1b[2J\n{number}")
    assert 0 < len(caplog.messages) < 50
    assert all(line.isprintable() for line in caplog.messages)
