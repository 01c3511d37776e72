"""The tickets that a shard has issued: whose each is, and until when it is good. No I/O."""

import math
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from mq.protocol.errors import Busy
from mq.protocol.principals import Principal
from mq.protocol.same_host import TICKET_SECONDS, TOKEN_BYTES, Purpose

MAX_TICKETS = 1024

QUARANTINE_SECONDS = 6.0
"""The router may hear of a revoked key after the shard does, and pass on its requests until then.
A router that is this far behind has been restarted."""


class Grant(NamedTuple):
    principal: str
    purpose: Purpose
    secret: bytes
    proof: bytes
    expires_at: float


class Tickets:
    def __init__(self) -> None:
        self._by_secret: dict[bytes, Grant] = {}
        self._by_asker: dict[tuple[bytes, Purpose], Grant] = {}
        self._principals: dict[str, Principal] = {}
        self._quarantined_until: dict[str, float] = {}

    def issue(self, client: bytes, principal: str, purpose: Purpose, now: float) -> Grant:
        """It replaces the client's last one, so asking again and again pushes out no other's."""
        if now < self._quarantined_until.get(principal, -math.inf):
            raise Busy(f"A key of {principal!r} has just been revoked.")
        self._withdraw((client, purpose))
        if len(self._by_asker) >= MAX_TICKETS:
            self._withdraw(next(iter(self._by_asker)))
        secret, proof = secrets.token_bytes(TOKEN_BYTES), secrets.token_bytes(TOKEN_BYTES)
        grant = Grant(principal, purpose, secret, proof, now + TICKET_SECONDS)
        self._by_secret[secret] = self._by_asker[client, purpose] = grant
        return grant

    def redeem(self, secret: bytes, now: float) -> Grant | None:
        grant = self._by_secret.pop(secret, None)
        return grant if grant and now < grant.expires_at else None

    def review(self, principals: Mapping[str, Principal], now: float) -> set[str]:
        """Void the tickets of the principals that have lost a key, and name them."""
        revoked = {
            name
            for name, before in self._principals.items()
            if name not in principals or not set(before.keys) <= set(principals[name].keys)
        }
        self._principals = dict(principals)
        for asker, grant in list(self._by_asker.items()):
            if grant.principal in revoked:
                self._withdraw(asker)
        self._quarantined_until = {
            name: until for name, until in self._quarantined_until.items() if until > now
        } | dict.fromkeys(revoked, now + QUARANTINE_SECONDS)
        return revoked

    def _withdraw(self, asker: tuple[bytes, Purpose]) -> None:
        if grant := self._by_asker.pop(asker, None):
            self._by_secret.pop(grant.secret, None)
