"""Tickets, without I/O."""

import pytest

from mq.protocol.errors import Busy
from mq.protocol.principals import Principal, Rule
from mq.protocol.same_host import TICKET_SECONDS
from mq.shard.tickets import MAX_TICKETS, QUARANTINE_SECONDS, Tickets


def test_a_ticket_expires():
    tickets = Tickets()
    first, second = (tickets.issue(client, "ann", "fetch", 0) for client in (b"1", b"2"))
    assert tickets.redeem(first.secret, TICKET_SECONDS - 0.1).principal == "ann"
    assert tickets.redeem(second.secret, TICKET_SECONDS) is None


def test_only_many_clients_push_a_ticket_out():
    tickets = Tickets()
    first, second = (tickets.issue(client, "ann", "fetch", 0) for client in (b"1", b"2"))
    for _ in range(2 * MAX_TICKETS):
        tickets.issue(b"greedy", "bob", "fetch", 0)
    assert tickets.redeem(first.secret, 0)
    for number in range(MAX_TICKETS):
        tickets.issue(b"client %d" % number, "bob", "fetch", 0)
    assert tickets.redeem(second.secret, 0) is None


def test_a_principal_that_loses_a_key_has_no_tickets_until_the_router_knows():
    tickets = Tickets()
    tickets.review({"ann": Principal("ann", 1, ("a", "b")), "bob": Principal("bob", 2, ("c",))}, 0)
    anns, bobs = (tickets.issue(name.encode(), name, "fetch", 0) for name in ("ann", "bob"))
    more_for_bob = Principal("bob", 2, ("c", "d"), (Rule("read", "cluster"),))
    assert tickets.review({"ann": Principal("ann", 1, ("a",)), "bob": more_for_bob}, 0) == {"ann"}
    assert tickets.redeem(anns.secret, 0) is None
    assert tickets.redeem(bobs.secret, 0)
    with pytest.raises(Busy):
        tickets.issue(b"ann", "ann", "fetch", QUARANTINE_SECONDS - 0.1)
    assert tickets.issue(b"ann", "ann", "fetch", QUARANTINE_SECONDS)
    assert tickets.review({"bob": more_for_bob}, 9) == {"ann"}
