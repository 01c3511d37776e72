"""Tickets, without I/O."""

from mq.auth.principals import client_id
from mq.protocol.shm import TICKET_SECONDS
from mq.shard.shm.acceptor import MAX_TICKETS, Tickets


def test_a_ticket_expires():
    tickets = Tickets()
    first, second = (tickets.issue(client_id(each, "ann"), "fetch", 0) for each in (b"1", b"2"))
    assert tickets.redeem(first.secret, TICKET_SECONDS - 0.1).key == "ann"
    assert tickets.redeem(second.secret, TICKET_SECONDS) is None


def test_only_many_clients_push_a_ticket_out():
    tickets = Tickets()
    first, second = (tickets.issue(client, "fetch", 0) for client in (b"1", b"2"))
    for _ in range(2 * MAX_TICKETS):
        tickets.issue(b"greedy", "fetch", 0)
    assert tickets.redeem(first.secret, 0)
    for number in range(MAX_TICKETS):
        tickets.issue(b"client %d" % number, "fetch", 0)
    assert tickets.redeem(second.secret, 0) is None
