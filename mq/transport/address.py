"""Network addresses as users write them."""

import ipaddress
import re
from typing import NamedTuple

from mq.protocol.errors import InvalidConfig

DEFAULT_PORT = 7650
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]*))(?::([0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        match = _ADDRESS.fullmatch(text.strip().lower())
        if not match or (port := int(match[3] or default_port)) > 65535:
            raise InvalidConfig(
                f"{text[:80]!r} is not an address. Write host:port, as in 127.0.0.1:{default_port}."
            )
        return cls(match[1] or match[2], port)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can connect. A name other than localhost may mean anything."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
