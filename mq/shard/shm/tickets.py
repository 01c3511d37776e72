"""The tickets that a shard has issued: whose each is, and until when it is good. No I/O."""

import secrets
from typing import NamedTuple

from mq.auth.principals import key_of
from mq.protocol.shm import TICKET_SECONDS, TOKEN_BYTES, Purpose

MAX_TICKETS = 1024


class IssuedTicket(NamedTuple):
    key: str
    purpose: Purpose
    secret: bytes
    proof: bytes
    expires_at: float


class Tickets:
    def __init__(self) -> None:
        self._by_secret: dict[bytes, IssuedTicket] = {}
        self._by_client: dict[tuple[bytes, Purpose], IssuedTicket] = {}

    def issue(self, client: bytes, purpose: Purpose, now: float) -> IssuedTicket:
        """It replaces the client's last one, so asking again and again pushes out no other's."""
        self._withdraw((client, purpose))
        if len(self._by_client) >= MAX_TICKETS:
            self._withdraw(next(iter(self._by_client)))
        secret, proof = secrets.token_bytes(TOKEN_BYTES), secrets.token_bytes(TOKEN_BYTES)
        ticket = IssuedTicket(key_of(client), purpose, secret, proof, now + TICKET_SECONDS)
        self._by_secret[secret] = self._by_client[client, purpose] = ticket
        return ticket

    def redeem(self, secret: bytes, now: float) -> IssuedTicket | None:
        ticket = self._by_secret.pop(secret, None)
        return ticket if ticket and now < ticket.expires_at else None

    def _withdraw(self, holder: tuple[bytes, Purpose]) -> None:
        if ticket := self._by_client.pop(holder, None):
            self._by_secret.pop(ticket.secret, None)
