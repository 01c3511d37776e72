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
        self._by_asker: dict[tuple[bytes, Purpose], IssuedTicket] = {}

    def issue(self, client: bytes, purpose: Purpose, now: float) -> IssuedTicket:
        """It replaces the client's last one, so asking again and again pushes out no other's."""
        self._withdraw((client, purpose))
        if len(self._by_asker) >= MAX_TICKETS:
            self._withdraw(next(iter(self._by_asker)))
        secret, proof = secrets.token_bytes(TOKEN_BYTES), secrets.token_bytes(TOKEN_BYTES)
        grant = IssuedTicket(key_of(client), purpose, secret, proof, now + TICKET_SECONDS)
        self._by_secret[secret] = self._by_asker[client, purpose] = grant
        return grant

    def redeem(self, secret: bytes, now: float) -> IssuedTicket | None:
        grant = self._by_secret.pop(secret, None)
        return grant if grant and now < grant.expires_at else None

    def _withdraw(self, asker: tuple[bytes, Purpose]) -> None:
        if grant := self._by_asker.pop(asker, None):
            self._by_secret.pop(grant.secret, None)
