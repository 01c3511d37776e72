"""A node's settings. Each is defined once here, and so has a key, a variable and a flag."""

import ipaddress
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from mq.coordinator.store.location import EtcdLocation, Location, SqliteLocation, parse_location
from mq.machine.cpu_list import format_cpus, parse_cpus
from mq.process.supervision import StoreCredentials
from mq.protocol import units
from mq.protocol.errors import InvalidConfig
from mq.transport.address import DEFAULT_PORT, Address
from mq.transport.keys import read_cluster_key

MAX_SHARDS = 256

KAFKA_PORT = 9092

_METRICS_PORT = 7651
_KAFKA_LIBRARIES = ("kio",)
_LOOPBACK = Address("127.0.0.1", DEFAULT_PORT)
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True} | dict.fromkeys(
    ("false", "no", "off", "0"), False
)

Parse = Callable[[str], Any]
Bytes = int
Milliseconds = int


class Setting(NamedTuple):
    parse: Parse
    placeholder: str | None
    """What stands for the value in the help. A switch has none: it is `--name` or `--no-name`."""

    meaning: str
    spell: Callable[[Any], str] = str
    """The inverse of `parse`."""


def switch(meaning: str) -> Setting:
    def parse_switch(text: str) -> bool:
        if text.lower() not in _SWITCH_WORDS:
            raise ValueError(f"{text[:80]!r} is not true or false")
        return _SWITCH_WORDS[text.lower()]

    return Setting(parse_switch, None, meaning, lambda on: str(on).lower())


def _choice(meaning: str, *words: str) -> Setting:
    def parse_word(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{text[:80]!r} is not one of {', '.join(words)}")
        return text.lower()

    return Setting(parse_word, "|".join(words), meaning)


def _size(low: str, high: str, meaning: str) -> Setting:
    return Setting(_within(low, high, units.parse_bytes), "SIZE", meaning, units.format_bytes)


def _duration(low: str, high: str, meaning: str) -> Setting:
    parse = _within(low, high, units.parse_milliseconds)
    return Setting(parse, "DURATION", meaning, units.format_milliseconds)


def _within(low: str, high: str, parse: Callable[[str], int] = units.parse_count) -> Parse:
    def parse_within(text: str) -> int:
        if not parse(low) <= (value := parse(text)) <= parse(high):
            raise ValueError(f"{text!r} is not between {low} and {high}")
        return value

    return parse_within


def parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parse_listen(text: str, default_port: int = DEFAULT_PORT) -> Address:
    if text.isdecimal():
        raise ValueError(f"{text!r} has no host. Write 127.0.0.1:{text}")
    return Address.parse(text, default_port)


def _parse_advertise(text: str) -> Address:
    if text.isdecimal() or _is_wildcard(address := Address.parse(text, default_port=0)):
        raise ValueError(f"nobody can connect to {text!r}. Give this machine's name or address")
    return address


def _advertised(meaning: str) -> Setting:
    return Setting(
        _parse_advertise, "HOST[:PORT]", meaning, lambda address: str(address).removesuffix(":0")
    )


def _parse_rack(text: str) -> str:
    if len(text) > 64:
        raise ValueError("a rack's name has 64 characters at most")
    return text


def _parse_user(text: str) -> str:
    if ":" in text:  # As etcdctl takes it.
        raise ValueError("give the name alone, and put the password in store_password_file")
    return text


def _is_wildcard(address: Address) -> bool:
    try:
        return ipaddress.ip_address(address.host).is_unspecified
    except ValueError:
        return False


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    """`None` stands for a default that depends on the machine or the data folder."""

    data_dir: Annotated[Path, Setting(parse_path, "FOLDER", "The folder for this node's data")] = (
        Path("mq-data")
    )
    listen: Annotated[
        Address, Setting(_parse_listen, "HOST:PORT", "The address to accept clients on")
    ] = _LOOPBACK
    advertise: Annotated[
        Address | None, _advertised("The address by which clients and other nodes reach this one")
    ] = None
    key_file: Annotated[
        Path | None,
        Setting(parse_path, "FILE", "The cluster key, with which only allowed keys can connect"),
    ] = None
    insecure: Annotated[bool, switch("Listen beyond loopback without a key, open to all")] = False
    node_id: Annotated[
        int | None,
        Setting(_within("1", "1000000"), "N", "This node's number, unique in its cluster"),
    ] = None
    standalone: Annotated[
        bool | None, switch("This node is the whole cluster, so topics wait for no other to join")
    ] = None
    rack: Annotated[str | None, Setting(_parse_rack, "NAME", "Replicas are spread over racks")] = (
        None
    )
    shards: Annotated[
        int | None, Setting(_within("1", str(MAX_SHARDS)), "N", "How many shard processes to run")
    ] = None
    cpus: Annotated[
        tuple[int, ...] | None,
        Setting(
            parse_cpus, "LIST", "The CPUs to use and pin shards to, such as 0-3,8", format_cpus
        ),
    ] = None
    nic: Annotated[
        str | None, Setting(str, "NAME", "The network interface that the router should be near")
    ] = None
    store: Annotated[
        Location | None,
        Setting(parse_location, "URL", "Where metadata lives: sqlite:PATH or etcd://a:2379,b:2379"),
    ] = None
    store_ca_file: Annotated[
        Path | None, Setting(parse_path, "FILE", "The authority that signed etcd's certificates")
    ] = None
    store_cert_file: Annotated[
        Path | None, Setting(parse_path, "FILE", "The certificate to show to etcd")
    ] = None
    store_key_file: Annotated[
        Path | None, Setting(parse_path, "FILE", "That certificate's key")
    ] = None
    store_user: Annotated[
        str | None, Setting(_parse_user, "NAME", "The user to log in to etcd as")
    ] = None
    store_password_file: Annotated[
        Path | None, Setting(parse_path, "FILE", "A file that holds that user's password")
    ] = None
    store_insecure: Annotated[
        bool, switch("Use an etcd beyond loopback without TLS or credentials, despite key_file")
    ] = False
    peer_port: Annotated[
        int | None,
        Setting(
            _within("1", "65000"),
            "PORT",
            "The coordinator's port; the shards take those that follow",
        ),
    ] = None
    kafka_listen: Annotated[
        Address | None,
        Setting(
            lambda text: _parse_listen(text, KAFKA_PORT),
            "HOST:PORT",
            "The address to accept Kafka clients on",
        ),
    ] = None
    kafka_advertise: Annotated[
        Address | None, _advertised("The address by which Kafka clients reach this node")
    ] = None
    kafka_leader_acks: Annotated[
        bool, switch("Answer a Kafka producer's acks=1 once the leader alone has the records")
    ] = False
    kafka_ca_file: Annotated[
        Path | None,
        Setting(parse_path, "FILE", "The authority that signs Kafka clients' certificates"),
    ] = None
    kafka_cert_file: Annotated[
        Path | None,
        Setting(parse_path, "FILE", "The certificate to show to Kafka clients, for TLS"),
    ] = None
    kafka_key_file: Annotated[
        Path | None, Setting(parse_path, "FILE", "That certificate's key")
    ] = None
    metrics_listen: Annotated[
        Address | None,
        Setting(
            lambda text: _parse_listen(text, _METRICS_PORT),
            "HOST:PORT",
            "The address for Prometheus's /metrics, and for /health and /ready",
        ),
    ] = None
    metrics_insecure: Annotated[
        bool, switch("Serve metrics beyond loopback, though they have no authentication")
    ] = False
    hot_tail: Annotated[
        Bytes,
        _size("1MiB", "1TiB", "The page cache kept for recent records, for all shards together"),
    ] = 128 << 20
    shm_limit: Annotated[
        Bytes,
        _size("0", "64GiB", "Each shard's memory for the rings of same-host clients; 0 for none"),
    ] = 256 << 20
    disk_reserve: Annotated[
        Bytes,
        _size("0", "1024TiB", "The free disk space at which writes are refused with DiskFull"),
    ] = 256 << 20
    replica_lag: Annotated[
        Milliseconds,
        _duration("500ms", "1h", "How long a follower may lag before it leaves the ISR"),
    ] = 5000
    log_level: Annotated[
        str, _choice("The least that is logged", "debug", "info", "warning", "error")
    ] = "info"
    log_format: Annotated[str, _choice("How each line of the log is written", "text", "json")] = (
        "text"
    )

    def __post_init__(self) -> None:
        if _is_wildcard(self.listen) and not self.advertise:
            raise InvalidConfig(
                f"listen is {self.listen}, which tells clients nothing about where to connect. "
                "Set advertise to this machine's name or address."
            )
        if read_cluster_key(self.key_file) and self.insecure:
            raise InvalidConfig("key_file and insecure contradict each other. Remove one.")
        if not (self.key_file or self.insecure or self.listen.is_loopback):
            raise InvalidConfig(
                f"listen is {self.listen}, where other machines could read, write and delete "
                "everything. Make a key with `mq key new-cluster FILE` and set key_file, or, on a "
                "network that you trust, pass --insecure."
            )
        self._check_kafka()
        is_exposed = self.metrics_listen and not self.metrics_listen.is_loopback
        if is_exposed and not (self.metrics_insecure or self.insecure):
            raise InvalidConfig(
                f"metrics_listen is {self.metrics_listen}, where other machines could read the "
                "names of topics and groups without a key. Use 127.0.0.1, or, behind a firewall, "
                "pass --metrics-insecure."
            )
        self._check_store()

    @property
    def expects_peers(self) -> bool:
        """By default, a node whose store is not in its folder is one of several."""
        if self.standalone is not None:
            return not self.standalone
        if isinstance(self.store, SqliteLocation):
            return not self.store.path.resolve().is_relative_to(self.data_dir.resolve())
        return self.store is not None

    @property
    def store_credentials(self) -> StoreCredentials:
        ca_file, cert_file, key_file, password_file = (
            str(file.absolute()) if file else None
            for file in (
                self.store_ca_file,
                self.store_cert_file,
                self.store_key_file,
                self.store_password_file,
            )
        )
        return StoreCredentials(ca_file, cert_file, key_file, self.store_user, password_file)

    @property
    def kafka_address(self) -> Address | None:
        """What Kafka clients are told. A port of 0 stands for the one that the listener gets."""
        if not (listen := self.kafka_listen):
            return None
        if told := self.kafka_advertise:
            return told._replace(port=told.port or listen.port)
        if self.advertise and (_is_wildcard(listen) or listen.host == self.listen.host):
            return listen._replace(host=self.advertise.host)
        return listen

    def _check_store(self) -> None:
        if self.store_key_file and not self.store_cert_file:
            raise InvalidConfig("store_key_file is set without store_cert_file. Set both.")
        if bool(self.store_user) != bool(self.store_password_file):
            raise InvalidConfig("store_user and store_password_file go together. Set both.")
        uses_tls = self.store_ca_file or self.store_cert_file
        if not isinstance(self.store, EtcdLocation):
            if uses_tls or self.store_user:
                raise InvalidConfig(
                    "The store's user and TLS files are for etcd. Set store to etcd://HOST:PORT."
                )
            return
        remote = [address for address in self.store.endpoints if not address.is_loopback]
        if not remote or self.store_insecure:
            return
        if self.key_file and not (uses_tls and (self.store_cert_file or self.store_user)):
            raise InvalidConfig(
                f"This node has a key_file, but would use etcd at {remote[0]} without "
                f"{'credentials' if uses_tls else 'TLS'}, so whoever reaches that etcd could "
                "rewrite the cluster's rules. Set store_ca_file, and store_cert_file or "
                "store_user. Or, behind a firewall, pass --store-insecure."
            )
        if self.store_user and not uses_tls:
            raise InvalidConfig(
                f"The password of store_user would travel to {remote[0]} in the clear. Set "
                "store_ca_file, or, on a network that you trust, pass --store-insecure."
            )

    def _check_kafka(self) -> None:
        if not (self.kafka_listen and self.kafka_address):
            for name in SETTINGS:
                if name.startswith("kafka_") and getattr(self, name):
                    raise InvalidConfig(f"{name} is set without kafka_listen. Set both.")
            return
        require_kafka_extra()
        if _is_wildcard(self.kafka_address):
            raise InvalidConfig(
                f"kafka_listen is {self.kafka_listen}, which tells clients nothing about where to "
                "connect. Set kafka_advertise to this machine's name or address."
            )
        self._check_kafka_tls()
        if not (self.key_file or self.insecure or self.kafka_listen.is_loopback):
            raise InvalidConfig(
                f"kafka_listen is {self.kafka_listen}, where other machines could read, write and "
                "delete everything. Secure the cluster with key_file, or, on a network that you "
                "trust, pass --insecure."
            )

    def _check_kafka_tls(self) -> None:
        if self.key_file and not (self.kafka_cert_file and self.kafka_ca_file):
            raise InvalidConfig(
                "This node has a key_file, so its Kafka clients must prove their names by TLS. Set "
                "kafka_cert_file and kafka_key_file to its certificate and key, and kafka_ca_file "
                "to the authority that signs theirs. Or remove kafka_listen."
            )
        if self.kafka_cert_file:
            from mq.transport.tls_files import server_context  # Only TLS pays for OpenSSL.

            server_context(self.kafka_cert_file, self.kafka_key_file, self.kafka_ca_file)
        elif self.kafka_key_file or self.kafka_ca_file:
            name = "kafka_key_file" if self.kafka_key_file else "kafka_ca_file"
            raise InvalidConfig(f"{name} is set without kafka_cert_file. Set both.")


def require_kafka_extra() -> None:
    if not all(map(find_spec, _KAFKA_LIBRARIES)):
        # Another Python's pip would not find this mq, and would fetch a package of the same name.
        pip = f"{shlex.quote(sys.executable)} -m pip"
        raise InvalidConfig(f"The Kafka listener needs its libraries: {pip} install 'mq[kafka]'")


SETTINGS: dict[str, Setting] = {
    name: hint.__metadata__[0] for name, hint in NodeConfig.__annotations__.items()
}
