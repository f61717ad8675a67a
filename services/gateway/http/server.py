"""uvicorn, inside the service's own event loop."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import uvicorn

from splitfire.rpc import own

BACKLOG = 2048
# Longer than clients and proxies keep an idle connection, so that they never send into one that is closing.
_KEEP_ALIVE_S = 75
_STOP_GRACE_S = 1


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
            ssl_certfile=own.security().tls_cert,
            ssl_keyfile=own.security().tls_key,
            backlog=BACKLOG,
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
