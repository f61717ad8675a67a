"""The listening socket, and uvicorn on it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn

from splitfire.errors import ConfigError
from splitfire.rpc.channels import join_address

_BACKLOG = 2048
# Longer than clients and proxies keep an idle connection, so that they never send into one that is closing.
_KEEP_ALIVE_S = 75
_STOP_GRACE_S = 1


def listen(host: str, port: int) -> socket.socket:
    problem = f"cannot listen on {join_address(host, port)}"
    if not 0 <= port < 65536:
        raise ConfigError(f"{problem}: a port is from 0 to 65535")
    try:
        places = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"{problem}: unknown host") from None
    # Of a name's addresses, IPv4 is the one that every client can reach.
    family, _, _, _, address = min(places, key=lambda place: place[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        raise ConfigError(f"{problem}: {os.strerror(error.errno or 0).lower()}") from None


class HttpServer(uvicorn.Server):
    """Leaves signals to the service's main loop, and sleeps while idle."""

    def __init__(self, app: Any, stopping: asyncio.Event) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_STOP_GRACE_S,
        )
        super().__init__(config)
        self._stopping = stopping

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stopping.wait()
