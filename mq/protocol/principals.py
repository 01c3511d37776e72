"""Who may use a secured cluster, and for what: names, their keys, and their rules."""

import re
from random import Random
from typing import Literal, get_args

from msgspec import Struct

from mq.protocol.errors import InvalidConfig

Right = Literal["read", "write", "admin"]
Resource = Literal["topic", "group", "transactional-id", "cluster"]
RIGHTS: tuple[Right, ...] = get_args(Right)

CLUSTER = "@cluster"
"""The principal of the cluster key. No other can have the name."""

MAX_PRINCIPALS = 10_000
MAX_PRINCIPAL_KEYS = 16
MAX_PRINCIPAL_RULES = 1000
MAX_RULES = 50_000
"""Of all principals together."""

NOBODYS_ID_SPACE = (1 << 15) - 1
"""That of a certificate whose name has no rules. Names take the lowest free, so none has it."""

PUBLIC_PREFIX = "mq-public-"
SECRET_PREFIX = "mq-secret-"

_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")
_PUBLIC_KEY = re.compile(PUBLIC_PREFIX + "[0-9a-f]{64}")
_TOPIC_PATTERN = re.compile(r"(?!__)[A-Za-z0-9._-]*\*?")
_MAX_PATTERN_LENGTH = 250
_DRAWN_BITS = 48


class Rule(Struct, frozen=True, order=True):
    """One right on the things that `pattern` names: one name, or a prefix and then `*`."""

    right: Right
    resource: Resource
    pattern: str = ""
    """The cluster has none."""

    def __str__(self) -> str:
        target = f"{self.resource} {self.pattern!r}" if self.pattern else "the cluster"
        return f"{self.right} on {target}"


class Principal(Struct, frozen=True, omit_defaults=True):
    """A name, the public keys that stand for it, and what it may do."""

    name: str
    id_space: int
    """The upper bits of its producer ids, so that it cannot write as another's producer."""

    keys: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    certificates_revoked_before: int | None = None
    """In milliseconds since the epoch. A certificate that was valid earlier is shut out."""

    @property
    def in_use(self) -> bool:
        """Whether it has a key or a rule. Only then is it listed."""
        return bool(self.keys or self.rules)

    @property
    def exists(self) -> bool:
        """A revocation outlasts keys and rules, or new rules would revive the certificates."""
        return self.in_use or self.certificates_revoked_before is not None


def draw_producer_id(id_space: int | None, random: Random) -> int:
    """An open cluster has no spaces."""
    if id_space is None:
        return random.getrandbits(63)
    return id_space << _DRAWN_BITS | random.getrandbits(_DRAWN_BITS)


def id_space_of(producer_id: int) -> int:
    return producer_id >> _DRAWN_BITS


def check_principal_name(name: str) -> None:
    if name.lower().startswith((PUBLIC_PREFIX, SECRET_PREFIX)):
        raise InvalidConfig("That is a key, where a name belongs. Give a name such as 'billing'.")
    if not _NAME.fullmatch(name):
        raise InvalidConfig(
            f"{name[:80]!r} is not a valid name for a key. Use 1 to 64 small letters, digits and "
            "'._@-', beginning with a letter or a digit."
        )


def parse_public_key(text: str) -> str:
    """No error repeats the text, which may be a secret given by mistake."""
    key = text.strip().lower()
    if SECRET_PREFIX in key:
        raise InvalidConfig(
            "That is the secret half of a key, which must stay in its file. "
            "`mq key show FILE` prints the public half."
        )
    if not _PUBLIC_KEY.fullmatch(key):
        raise InvalidConfig(
            f"A public key is {PUBLIC_PREFIX!r} and 64 hexadecimal digits. "
            "`mq key show FILE` prints one."
        )
    return key


def check_rule(rule: Rule) -> None:
    pattern = rule.pattern
    if rule.right not in RIGHTS:
        raise InvalidConfig(f"{rule.right!r} is not a right. Use read, write or admin.")
    if rule.resource == "cluster":
        if pattern or rule.right == "write":
            raise InvalidConfig(
                "The cluster has the rights read and admin, and no name. "
                "To let a key write everywhere, give it write on the topic '*'."
            )
    elif not (
        0 < len(pattern) <= _MAX_PATTERN_LENGTH
        and pattern.isprintable()
        and pattern == pattern.strip()
        and "*" not in pattern[:-1]
    ):
        raise InvalidConfig(
            f"{pattern[:80]!r} names no {rule.resource}. Give a name, or a prefix and then '*'."
        )
    elif rule.resource == "topic" and not _TOPIC_PATTERN.fullmatch(pattern):
        raise InvalidConfig(
            f"{pattern[:80]!r} names no topic that a rule can cover. Names have letters, digits "
            "and '._-', and reading an internal topic takes admin on the cluster."
        )
