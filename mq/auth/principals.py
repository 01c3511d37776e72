"""How a request names its sender: by the key or certificate that the connection proved.

On a secured cluster a client's id, in rings and on the way to the coordinator, is that of its
connection followed by the public key that its handshake proved, or by `CLUSTER` for the cluster's.
So what is kept for a client is kept apart from other keys', and each process sees for itself when
a key is revoked. A Kafka client's ends with `Certificate.key`, whose prefix neither of those has.

`Principal` and `Rule` travel in the metadata, so they are in `mq.protocol.principals`.
"""

from typing import NamedTuple

from mq.protocol.principals import Principal, check_principal_name

CERTIFICATE_PREFIX = "certificate:"
_SEPARATOR = b"\0"


def client_id(connection: bytes, key: str) -> bytes:
    return connection + _SEPARATOR + key.encode()


def key_of(client: bytes) -> str:
    return client.rpartition(_SEPARATOR)[2].decode("latin-1")


class Certificate(NamedTuple):
    """What a TLS handshake proved. It stands for the principal of that name."""

    name: str
    valid_from_ms: int

    @classmethod
    def from_key(cls, key: str) -> "Certificate":
        valid_from, _, name = key.removeprefix(CERTIFICATE_PREFIX).partition(":")
        return cls(name, int(valid_from))

    @property
    def key(self) -> str:
        """What a client's id holds in place of a public key. Raises for a name that is none."""
        check_principal_name(self.name)
        return f"{CERTIFICATE_PREFIX}{self.valid_from_ms}:{self.name}"

    def is_revoked_by(self, principal: Principal) -> bool:
        before = principal.certificates_revoked_before
        return before is not None and self.valid_from_ms < before
