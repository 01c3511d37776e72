"""The nodes that have turned a client's handshake down, and for how long that counts."""

from mq.protocol.errors import Error
from mq.transport.address import Address

_REFUSAL_GRACE_SECONDS = 0.2
"""After one node has refused the client's handshake, the others get this long to admit it."""

_REFUSAL_EXPIRY_SECONDS = 0.7
"""Then the node is tried again, since the key may have been allowed meanwhile."""


class HandshakeRefusals(dict[Address, tuple[Error, float]]):
    """The nodes that have turned the client's handshake down, each with why and when."""

    def add(self, address: Address, error: Error, now: float) -> None:
        self.setdefault(address, (error, now))

    def forget(self, address: Address) -> None:
        self.pop(address, None)

    def in_force(self, now: float) -> Error | None:
        for error, refused_at in self.values():
            if _REFUSAL_GRACE_SECONDS <= now - refused_at < _REFUSAL_EXPIRY_SECONDS:
                return type(error)(str(error))
        return None

    def expired(self, now: float) -> list[Address]:
        return [each for each, (_, at) in self.items() if now - at >= _REFUSAL_EXPIRY_SECONDS]

    def take_expired(self, address: Address, now: float) -> bool:
        """Whether to try a node that has refused again now."""
        if is_expired := address in self.expired(now):
            del self[address]
        return is_expired
