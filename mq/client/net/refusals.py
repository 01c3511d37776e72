"""The nodes that have turned a client's handshake down, and for how long that counts."""

from mq.protocol.errors import Error
from mq.transport.address import Address

_GRACE_SECONDS = 0.2
"""The other nodes get this long to admit the client."""

_LAPSE_SECONDS = 0.7
"""Then the node is tried again, since the key may have been allowed meanwhile."""


class Refusals:
    def __init__(self) -> None:
        self._by_address: dict[Address, tuple[Error, float]] = {}

    def __contains__(self, address: Address) -> bool:
        return address in self._by_address

    def add(self, address: Address, error: Error, now: float) -> None:
        self._by_address.setdefault(address, (error, now))

    def forget(self, address: Address) -> None:
        self._by_address.pop(address, None)

    def standing(self, now: float) -> Error | None:
        for error, refused_at in self._by_address.values():
            if _GRACE_SECONDS <= now - refused_at < _LAPSE_SECONDS:
                return type(error)(str(error))
        return None

    def lapsed(self, now: float) -> list[Address]:
        return [each for each, (_, at) in self._by_address.items() if now - at >= _LAPSE_SECONDS]

    def take_lapsed(self, address: Address, now: float) -> bool:
        """Whether to try the node again now."""
        if address not in self._by_address or address not in self.lapsed(now):
            return False
        del self._by_address[address]
        return True
