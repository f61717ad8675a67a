"""Holding ports for children that have not started yet, so that all can start at once and know each other."""

import errno
import socket
import sys
from contextlib import ExitStack

from splitfire.errors import ConfigError


def reserve_port(held: ExitStack, host: str, port: int = 0, flag: str = "--port") -> int:
    """Checks that `port` can be listened on, or picks a free one for 0, and holds it until `held` closes.

    Linux lends a bound port to nobody else, yet lets a child listen on it, since this socket never does.
    """
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        holder = held.enter_context(socket.socket(family, kind))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
    except UnicodeError:
        raise ConfigError(f"--host {host!r} is not a host name or an address") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is already in use: choose another with {flag}") from None
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    reserved: int = holder.getsockname()[1]
    if sys.platform != "linux":  # elsewhere the holder would keep the child out too
        holder.close()
    return reserved
