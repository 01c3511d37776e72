"""A node's settings: one definition of each, read from a file, the environment and flags."""

import difflib
import ipaddress
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from mq.coordinator.store.location import EtcdLocation, Location, SqliteLocation, parse_location
from mq.node.cores import MAX_SHARDS, parse_cpus
from mq.protocol import units
from mq.protocol.errors import InvalidConfig
from mq.protocol.settings import did_you_mean
from mq.transport.address import DEFAULT_PORT, Address

_LOOPBACK = Address("127.0.0.1", DEFAULT_PORT)
_LOG_LEVELS = ("debug", "info", "warning", "error")
_MAX_FILE_BYTES = 64 << 10

Parse = Callable[[str], Any]
Bytes = int
Milliseconds = int


class _Setting(NamedTuple):
    parse: Parse
    meaning: str


def _within(low: str, high: str, parse: Callable[[str], int] = units.parse_count) -> Parse:
    def parse_within(text: str) -> int:
        if not parse(low) <= (value := parse(text)) <= parse(high):
            raise ValueError(f"{text!r} is not between {low} and {high}")
        return value

    return parse_within


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parse_listen(text: str) -> Address:
    if text.isdecimal():
        raise ValueError(f"{text!r} has no host. Write 127.0.0.1:{text}")
    return Address.parse(text)


def _parse_advertise(text: str) -> Address:
    if text.isdecimal() or _is_wildcard(address := Address.parse(text, default_port=0)):
        raise ValueError(f"nobody can connect to {text!r}. Give this machine's name or address")
    return address


def _parse_rack(text: str) -> str:
    if len(text) > 64:
        raise ValueError("a rack's name has 64 characters at most")
    return text


def _parse_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"{text!r} is not one of {', '.join(_LOG_LEVELS)}")
    return text.lower()


def _is_wildcard(address: Address) -> bool:
    try:
        return ipaddress.ip_address(address.host).is_unspecified
    except ValueError:
        return False


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    """`None` stands for a default that depends on the machine or the data folder."""

    data_dir: Annotated[Path, _Setting(_parse_path, "The folder for this node's data")] = Path(
        "mq-data"
    )
    listen: Annotated[Address, _Setting(_parse_listen, "The address to accept clients on")] = (
        _LOOPBACK
    )
    advertise: Annotated[
        Address | None,
        _Setting(_parse_advertise, "The address by which clients and other nodes reach this one"),
    ] = None
    node_id: Annotated[
        int | None, _Setting(_within("1", "1000000"), "This node's number, unique in its cluster")
    ] = None
    rack: Annotated[str | None, _Setting(_parse_rack, "Replicas are spread over racks")] = None
    shards: Annotated[
        int | None, _Setting(_within("1", str(MAX_SHARDS)), "How many shard processes to run")
    ] = None
    cpus: Annotated[
        tuple[int, ...] | None,
        _Setting(parse_cpus, "The cores to use and pin shards to, such as 0-3,8"),
    ] = None
    store: Annotated[
        Location | None,
        _Setting(parse_location, "Where metadata lives: sqlite:PATH or etcd://a:2379,b:2379"),
    ] = None
    store_ca_file: Annotated[
        Path | None, _Setting(_parse_path, "The authority that signed etcd's certificates")
    ] = None
    store_cert_file: Annotated[
        Path | None, _Setting(_parse_path, "The certificate to show to etcd")
    ] = None
    store_key_file: Annotated[Path | None, _Setting(_parse_path, "That certificate's key")] = None
    peer_port: Annotated[
        int | None,
        _Setting(
            _within("1", "65000"), "The coordinator's port; the shards take those that follow"
        ),
    ] = None
    hot_tail: Annotated[
        Bytes,
        _Setting(
            _within("1MiB", "1TiB", units.parse_bytes),
            "The page cache kept for recent records, for all shards together",
        ),
    ] = 128 << 20
    disk_reserve: Annotated[
        Bytes,
        _Setting(
            _within("0", "1024TiB", units.parse_bytes),
            "The free disk space at which writes are refused with DiskFull",
        ),
    ] = 256 << 20
    replica_lag: Annotated[
        Milliseconds,
        _Setting(
            _within("500ms", "1h", units.parse_milliseconds),
            "How long a follower may lag before it leaves the ISR",
        ),
    ] = 5000
    log_level: Annotated[str, _Setting(_parse_level, "One of debug, info, warning and error")] = (
        "info"
    )

    def __post_init__(self) -> None:
        if _is_wildcard(self.listen) and not self.advertise:
            raise InvalidConfig(
                f"listen is {self.listen}, which tells clients nothing about where to connect. "
                "Set advertise to this machine's name or address."
            )
        if self.store_key_file and not self.store_cert_file:
            raise InvalidConfig("store_key_file is set without store_cert_file. Set both.")
        uses_tls = self.store_ca_file or self.store_cert_file
        if uses_tls and not isinstance(self.store, EtcdLocation):
            raise InvalidConfig(
                "The store's TLS files are for etcd. Set store to etcd://HOST:PORT."
            )


_SETTINGS: dict[str, _Setting] = {
    name: hint.__metadata__[0] for name, hint in NodeConfig.__annotations__.items()
}
MEANINGS = {name: setting.meaning for name, setting in _SETTINGS.items()}


def load_config(file: Path | None, flags: Mapping[str, object]) -> NodeConfig:
    """The file, then `MQ_*` variables, then flags, of which those that are `None` do not count."""
    values: dict[str, Any] = {}
    if file:
        values |= _read(_load_toml(file), f"{file}: ", file.absolute().parent)
    values |= _read(_variables(), "In the MQ_* variables: ", Path())
    values |= _read({key: flag for key, flag in flags.items() if flag is not None}, "", Path())
    return NodeConfig(**values)


def variable_of(setting: str) -> str:
    return f"MQ_{setting.upper()}"


def _load_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_FILE_BYTES + 1)
        if len(text) <= _MAX_FILE_BYTES:
            return tomllib.loads(text)
    except OSError as error:
        raise InvalidConfig(f"Cannot read {file}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise InvalidConfig(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidConfig(
            f'{file} is not TOML: {error}. Write one setting a line, as in listen = "host:7650".'
        ) from None
    raise InvalidConfig(f"{file} is over {units.format_bytes(_MAX_FILE_BYTES)}. Check --config.")


def _variables() -> dict[str, str]:
    """Clients and other programs have `MQ_*` variables too, so only a near miss is refused."""
    settings = {variable_of(setting): setting for setting in MEANINGS}
    values = {}
    for variable, text in os.environ.items():
        if not (variable.startswith("MQ_") and text):
            continue
        if variable in settings:
            values[settings[variable]] = text
        elif nearest := difflib.get_close_matches(variable.upper(), settings, n=1, cutoff=0.85):
            raise InvalidConfig(f"There is no setting {variable!r}. Did you mean {nearest[0]!r}?")
    return values


def _read(given: Mapping[str, object], source: str, base: Path) -> dict[str, Any]:
    """Parse the settings of one source, whose relative paths begin at `base`."""
    values = {}
    for key, value in given.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise InvalidConfig(f"{source}Settings have no sections, but {key[:80]!r} is one.")
        if name not in _SETTINGS:
            hint = did_you_mean(name, _SETTINGS) or f"The settings are {', '.join(_SETTINGS)}."
            raise InvalidConfig(f"{source}There is no setting {key[:80]!r}. {hint}")
        if name in values:
            raise InvalidConfig(f"{source}{name} is set twice. Remove one.")
        try:
            values[name] = _anchored(_SETTINGS[name].parse(_as_text(value)), base)
        except ValueError as error:
            raise InvalidConfig(f"{source}{name}: {error}") from None
    return values


def _as_text(value: object) -> str:
    if type(value) is list and all(type(item) is int for item in value):
        value = ",".join(map(str, value))
    text = str(value).strip()
    if isinstance(value, bool | list) or not (text and text.isprintable()):
        raise ValueError(f"{text[:80]!r} is not a number or one line of text")
    return text


def _anchored(value: object, base: Path) -> object:
    if isinstance(value, SqliteLocation):
        return SqliteLocation(base / _parse_path(str(value.path)))
    return base / value if isinstance(value, Path) else value
