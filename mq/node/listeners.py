"""A node's listening sockets. The supervisor holds them, so addresses outlive its children."""

import errno
import os
import socket
from contextlib import ExitStack
from typing import NamedTuple

from mq.node.config import NodeConfig
from mq.protocol.errors import Error, InvalidConfig, Unavailable
from mq.transport.address import Address

_BACKLOG = 1024


class ListeningSocket(NamedTuple):
    fd: int
    advertised: Address


class Listeners(NamedTuple):
    router: ListeningSocket
    coordinator: ListeningSocket
    shards: tuple[ListeningSocket, ...]
    kafka: ListeningSocket | None
    metrics_fd: int | None
    local_router: Address
    """Where this machine reaches the router, which the advertised address may not tell."""


def open_listeners(config: NodeConfig, shards: int, cleanup: ExitStack) -> Listeners:
    check_peer_ports(config, shards)
    host = (config.advertise or config.listen).host

    def listen(port: int, setting: str, advertised_port: int = 0) -> ListeningSocket:
        opened = cleanup.enter_context(_listen(config.listen._replace(port=port), setting))
        return ListeningSocket(
            opened.fileno(), Address(host, advertised_port or opened.getsockname()[1])
        )

    router = listen(
        config.listen.port, "--listen", config.advertise.port if config.advertise else 0
    )
    coordinator, *for_shards = (
        listen(config.peer_port + number if config.peer_port else 0, "peer_port")
        for number in range(1 + shards)
    )
    kafka = None
    if config.kafka_listen and (told := config.kafka_address):
        flag = "--kafka-listen"
        opened = cleanup.enter_context(_listen(config.kafka_listen, flag, flag))
        kafka = ListeningSocket(
            opened.fileno(), told._replace(port=told.port or opened.getsockname()[1])
        )
    metrics_fd = None
    if config.metrics_listen:
        flag = "--metrics-listen"
        metrics_fd = cleanup.enter_context(_listen(config.metrics_listen, flag, flag)).fileno()
    return Listeners(router, coordinator, tuple(for_shards), kafka, metrics_fd, _local(router.fd))


def check_peer_ports(config: NodeConfig, shards: int) -> None:
    first = config.peer_port
    if first and first <= config.listen.port <= first + shards:
        raise InvalidConfig(
            f"The coordinator and the shards need the ports {first} to {first + shards}, and "
            f"listen has {config.listen.port}. Set peer_port to {config.listen.port + 10}."
        )


def _local(listener_fd: int) -> Address:
    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        host, port, *_ = listener.getsockname()
    return Address("127.0.0.1" if host in ("0.0.0.0", "::") else host, port)


def _listen(address: Address, setting: str, host_setting: str = "--listen") -> socket.socket:
    """Raises `Unavailable` for what may pass: at boot, names and addresses can come late."""
    failure: type[Error] = Unavailable
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, *_, resolved = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(
            resolved, family=family, backlog=_BACKLOG, dualstack_ipv6=address.host == "::"
        )
    except socket.gaierror:
        cause = "the name is unknown"
    except UnicodeError:
        failure, cause = InvalidConfig, "that is not a host's name"
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(
                f"Cannot listen on {address}: the port is in use. "
                f"Stop the program that has it, or choose another with {setting}."
            ) from None
        if isinstance(error, PermissionError):
            failure = InvalidConfig
        cause = os.strerror(error.errno or 0).lower()
    raise failure(
        f"Cannot listen on {address}: {cause}. "
        f"Give {host_setting} an address of this machine and a port above 1023."
    )
