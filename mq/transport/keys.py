"""Key files: a CURVE pair, and the public key of the cluster that it is for."""

import os
import stat
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from mq.protocol.errors import InvalidConfig, UnsupportedVersion
from mq.protocol.principals import PUBLIC_PREFIX, SECRET_PREFIX, parse_public_key

VERSION = 1
_KEY_BYTES = 32
_MAX_FILE_BYTES = 16 << 10
_MAKE_ONE = "`mq key new` makes one for a client, and `mq key new-cluster` one for nodes."


@dataclass(frozen=True)
class Key:
    public: str
    cluster: str
    """The public key that a node must prove to have."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls, cluster: str | None = None) -> "Key":
        """A client's key for that cluster, or else a cluster key."""
        public, secret = map(z85.decode, zmq.curve_keypair())
        return cls(public_text(public), cluster or public_text(public), secret)

    @property
    def is_cluster_key(self) -> bool:
        return self.public == self.cluster


def public_text(key: bytes) -> str:
    return PUBLIC_PREFIX + key.hex()


def public_bytes(key: str) -> bytes:
    return bytes.fromhex(key.removeprefix(PUBLIC_PREFIX))


def write_key(path: Path, key: Key) -> None:
    """To a new file that only its owner can read."""
    whose = "The key of an mq cluster's nodes" if key.is_cluster_key else "An mq client's key"
    text = (
        f"# {whose}. Keep this file secret.\n"
        f"version = {VERSION}\n"
        f'cluster = "{key.cluster}"\n'
        f'public = "{key.public}"\n'
        f'secret = "{SECRET_PREFIX}{key.secret.hex()}"\n'
    )
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)  # Or a power cut could take a key that is in use already.
        finally:
            os.close(folder)
    except FileExistsError:
        raise InvalidConfig(
            f"{path} exists, and a key is never overwritten. Choose another name."
        ) from None
    except OSError as error:
        raise InvalidConfig(f"Cannot write {path}: {error.strerror}.") from None


def read_key(path: Path) -> Key:
    """No error quotes the file."""
    fields = _read_fields(path)
    version = fields.get("version")
    if type(version) is not int:
        raise _not_a_key(path, "it states no version")
    if version != VERSION:
        raise UnsupportedVersion(
            f"{path} is a key file of version {version}, and this release reads {VERSION}. "
            "Upgrade mq."
        )
    public, cluster = (_public_field(path, fields, name) for name in ("public", "cluster"))
    try:
        secret = bytes.fromhex(str(fields.get("secret")).lower().removeprefix(SECRET_PREFIX))
    except ValueError:
        secret = b""
    if len(secret) != _KEY_BYTES:
        raise _not_a_key(path, "its `secret` is missing or damaged")
    if z85.decode(zmq.curve_public(z85.encode(secret))) != public_bytes(public):
        raise _not_a_key(path, "its `public` and `secret` are not a pair")
    return Key(public, cluster, secret)


def read_cluster_key(path: str | Path | None) -> Key | None:
    """A node of an open cluster has neither path nor key."""
    if path is None:
        return None
    key = read_key(Path(path))
    if not key.is_cluster_key:
        raise InvalidConfig(
            f"{path} is a client's key, which cannot run a node. Give key_file the file that "
            "`mq key new-cluster` made, the same on every node."
        )
    return key


def _read_fields(path: Path) -> dict[str, object]:
    if SECRET_PREFIX in str(path).lower():
        raise InvalidConfig("Give the path of a key file, not what the file holds.")
    try:
        with path.open("rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidConfig(f"Cannot read the key file {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise _not_a_key(path, "it is too large")
    if b"-----BEGIN " in content:
        raise InvalidConfig(
            f"{path} is not a key file but a PEM file, which only Kafka clients use. A certificate "
            "is admitted by `mq acl add`, and shut out by `mq key revoke-certificates`."
        )
    try:
        fields = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        raise _not_a_key(path, "it is not TOML in UTF-8") from None
    if "secret" in fields and mode & (stat.S_IROTH | stat.S_IWOTH):
        raise InvalidConfig(
            f"The key file {path} is open to every user of this machine. Run `chmod 600 {path}`, "
            "and replace the key if others may have read it."
        )
    return fields


def _public_field(path: Path, fields: dict[str, object], name: str) -> str:
    try:
        return parse_public_key(str(fields.get(name)))
    except InvalidConfig:
        raise _not_a_key(path, f"its `{name}` is not a public key") from None


def _not_a_key(path: Path, cause: str) -> InvalidConfig:
    return InvalidConfig(f"{path} is not a key file: {cause}. {_MAKE_ONE}")
