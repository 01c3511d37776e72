"""Which network interface carries a node's traffic, and the cards that lie under it."""

import ipaddress
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from mq.machine.files import SystemFiles
from mq.protocol.errors import InvalidConfig
from mq.protocol.settings import did_you_mean

_NET_FOLDER = "sys/class/net"


@dataclass(frozen=True)
class Card:
    name: str
    numa_node: int | None
    speed_mbit: int | None
    interrupts: tuple[int, ...]


@dataclass(frozen=True)
class Network:
    interface: str | None
    """A card, or a bond, VLAN or bridge over some."""

    chosen_because: str
    cards: tuple[Card, ...]
    """Those under the interface whose link is up. A bond's active one is first."""

    other_cards: tuple[Card, ...]

    @property
    def numa_node(self) -> int | None:
        return next((card.numa_node for card in self.cards if card.numa_node is not None), None)


def read_network(files: SystemFiles, named: str | None, hosts: Iterable[str]) -> Network:
    """`hosts` are the node's own. Names among them are passed over: a lookup could hang."""
    names = files.names(_NET_FOLDER)
    if named and named not in names:
        hint = did_you_mean(named, names) or f"Choose from {', '.join(names) or 'none'}."
        raise InvalidConfig(f"nic: this machine has no interface {named!r}. {hint}")
    cards = {name: card for name in names if (card := _read_card(files, name))}
    fastest = max(cards, key=lambda name: cards[name].speed_mbit or 0, default=None)
    candidates = [
        (named, "the nic setting names it"),
        *((_interface_of(files, host), f"it has the address {host}") for host in hosts),
        (_default_route(files), "it has the default route"),
        (fastest, "it is the fastest"),
    ]
    for interface, reason in candidates:
        if interface:
            used = [cards.pop(name) for name in _under(files, interface) if name in cards]
            return Network(interface, reason, tuple(used), tuple(cards.values()))
    return Network(None, "none is up", (), ())


def _read_card(files: SystemFiles, name: str) -> Card | None:
    folder = f"{_NET_FOLDER}/{name}"
    is_up = files.text(f"{folder}/operstate") in ("up", "unknown")
    if not (is_up and files.exists(f"{folder}/device")):
        return None
    device = f"{folder}/device"
    if not files.exists(f"{device}/numa_node"):
        device += "/.."  # A virtio device is a child of the PCI device that has these files.
    return Card(
        name,
        files.number(f"{device}/numa_node"),
        files.number(f"{folder}/speed"),
        tuple(files.numbered(f"{device}/msi_irqs")),
    )


def _under(files: SystemFiles, interface: str) -> list[str]:
    """The interface and all that it is stacked on."""
    found = [interface]
    for name in found:
        folder = f"{_NET_FOLDER}/{name}"
        lower = [each[6:] for each in files.names(folder) if each.startswith("lower_")]
        lower.sort(key=files.text(f"{folder}/bonding/active_slave").__ne__)
        found.extend([each for each in lower if each not in found])
    return found


def _interface_of(files: SystemFiles, host: str) -> str | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if address.is_loopback or address.is_unspecified:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        rows = files.rows("proc/net/if_inet6")
        return next((row[-1] for row in rows if row[:1] == [address.packed.hex()]), None)
    own = [
        route
        for route in _routes(files)
        if route.direct and route.network.prefixlen and address in route.network
    ]
    return max(own, key=lambda route: route.network.prefixlen).interface if own else None


def _default_route(files: SystemFiles) -> str | None:
    defaults = [route for route in _routes(files) if not route.network.prefixlen]
    return min(defaults, key=lambda route: route.metric).interface if defaults else None


@dataclass(frozen=True)
class _Route:
    interface: str
    network: ipaddress.IPv4Network
    direct: bool
    metric: int


def _routes(files: SystemFiles) -> Iterator[_Route]:
    for row in files.rows("proc/net/route")[1:]:
        with suppress(ValueError):
            interface, destination, gateway, _, _, _, metric, mask, *_ = row
            network = ipaddress.IPv4Network(f"{_dotted(destination)}/{_dotted(mask)}")
            yield _Route(interface, network, not int(gateway, 16), int(metric))


def _dotted(word: str) -> ipaddress.IPv4Address:
    return ipaddress.IPv4Address(int(word, 16).to_bytes(4, sys.byteorder))
