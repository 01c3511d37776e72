"""When failed handshakes count as a refusal."""

from random import Random

from mq import Unauthorized
from mq.client.net.handshakes import HandshakeFailures
from mq.client.runtime.session import Session
from mq.transport.address import Address
from mq.transport.keys import Key

BEHIND, CURRENT = Address("behind", 1), Address("current", 1)


def test_handshakes_that_a_starting_node_lets_time_out_are_no_refusal():
    failures = HandshakeFailures(BEHIND, Key.generate())
    assert not any(failures.judge("CURVE", now) for now in range(0, 300, 30))


def test_a_node_that_greets_but_hangs_up_time_after_time_has_another_key():
    failures = HandshakeFailures(BEHIND, Key.generate())
    assert [bool(failures.judge("CURVE", now)) for now in (0, 0.1, 0.2)] == [False, False, True]


def test_one_nodes_refusal_does_not_count_while_another_admits_the_client():
    session = Session([BEHIND, CURRENT], 30, Random(0))
    session.advance(0)
    session.refused(BEHIND, Unauthorized("No."), 0)
    assert session.requests.lockout() is None
    session.connected(CURRENT, 0.3)
    assert session.requests.lockout() is None
    session.disconnected(CURRENT, 0.4)
    assert isinstance(session.requests.lockout(), Unauthorized)
