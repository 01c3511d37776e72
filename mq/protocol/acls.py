"""The control requests about keys and rules, which the active coordinator answers.

A change is answered once every live node has applied it, with the principal as it then stands.
"""

from mq.protocol.control import Request
from mq.protocol.principals import Principal, Rule


class AllowKey(Request[Principal], frozen=True, tag="AllowKey"):
    """Let a public key connect under a name, beside the keys that the name has."""

    name: str
    key: str


class RevokeKeys(Request[Principal], frozen=True, tag="RevokeKeys"):
    """The name keeps its rules."""

    name: str
    keys: tuple[str, ...]


class RevokeCertificates(Request[Principal], frozen=True, tag="RevokeCertificates"):
    """Shut out the name's TLS certificates that were valid before a time. None is ever let back."""

    name: str
    before_ms: int | None = None
    """`None` is the present, by the coordinator's clock."""


class AddRules(Request[Principal], frozen=True, tag="AddRules"):
    name: str
    rules: tuple[Rule, ...]


class RemoveRules(Request[Principal], frozen=True, tag="RemoveRules"):
    name: str
    rules: tuple[Rule, ...]


class ListPrincipals(Request[tuple[Principal, ...]], frozen=True, tag="ListPrincipals"):
    """Sorted by name."""

    name: str | None = None
    """`None` asks for all."""


class DescribeSelf(Request[Principal], frozen=True, tag="DescribeSelf"):
    """The principal of the connection that asks."""


AccessChange = AllowKey | RevokeKeys | RevokeCertificates | AddRules | RemoveRules
AccessQuery = ListPrincipals | DescribeSelf
