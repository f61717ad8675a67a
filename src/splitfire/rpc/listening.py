"""Opens and checks listening sockets, with errors that name the cause."""

import errno
import ipaddress
import os
import socket
from typing import Any

from splitfire.errors import ConfigError
from splitfire.rpc.channels import join_address


def listen(host: str, port: int, backlog: int) -> socket.socket:
    # Of a name's addresses, IPv4 is the one that every client can reach.
    family, address = min(_resolve(host, port), key=lambda each: each[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=backlog, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        raise _cannot_listen(host, port, os.strerror(error.errno or 0)) from None


def check_bind(host: str, port: int) -> None:
    """Raises ConfigError if the port cannot be bound. gRPC gives no cause, and accepts any one address of a name."""
    addresses, errors = _resolve(host, port), []
    for family, address in addresses:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            errors.append(error)
    # `localhost` may have an IPv6 address on a machine without IPv6, which is no fault.
    fatal = errors if len(errors) == len(addresses) else [error for error in errors if error.errno == errno.EADDRINUSE]
    if fatal:
        raise _cannot_listen(host, port, str(fatal[0].strerror))


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(address[0]).is_loopback for _, address in _resolve(host, 0))


def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    if not 0 <= port < 65536:
        raise _cannot_listen(host, port, "a port is from 0 to 65535")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise _cannot_listen(host, port, "unknown host") from None
    return [(family, address) for family, _, _, _, address in found]


def _cannot_listen(host: str, port: int, cause: str) -> ConfigError:
    return ConfigError(f"cannot listen on {join_address(host, port)}: {cause.lower()}")
