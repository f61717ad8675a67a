"""The gateway's gRPC port."""

import asyncio
import socket
from functools import partial

from splitfire.config import LOOPBACK
from splitfire.process import credentials
from splitfire.rpc.channels import join_address
from splitfire.rpc.server import BaseServer, Statuses
from splitfire.rpc.tls import server_context
from splitfire.services.gateway.access import Access
from splitfire.services.gateway.admission import BodyBudget
from splitfire.services.gateway.api.grpc.interceptor import GatewayInterceptor
from splitfire.services.gateway.api.grpc.relay import Relay, Relays
from splitfire.services.gateway.connections import WRITE_TIMEOUT_S, Acceptor

MAX_CONNECTION_CALLS = 4096
IDLE_TIMEOUT_S = 300
_FLUSH_S = 0.5
_OPTIONS = (
    # A client that is paused answers no ping, and has as long as one that only reads nothing.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", int(1000 * WRITE_TIMEOUT_S)),
    ("grpc.http2.ping_timeout_ms", int(1000 * WRITE_TIMEOUT_S)),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_connection_idle_ms", 1000 * IDLE_TIMEOUT_S),
    # With probing, the window of a call that nobody reads would grow from 64 KiB to megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.max_concurrent_streams", MAX_CONNECTION_CALLS),
    # The library cancels the calls that Python has yet to take up once they are too many, or too old.
    ("grpc.server_max_unrequested_time_in_server", IDLE_TIMEOUT_S),
    ("grpc.server.max_pending_requests", 2 * MAX_CONNECTION_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_CONNECTION_CALLS),
)


class GrpcServer(BaseServer):
    def __init__(self, host: str, listener: socket.socket, status: Statuses, access: Access, bodies: BodyBudget):
        self._relays = Relays()
        super().__init__(status, GatewayInterceptor(access, bodies, self._relays), _OPTIONS)
        self._relays.server_port = self.server.add_insecure_port(f"{LOOPBACK}:0")
        self.connections = self._relays.connections
        self._listener = listener
        self.port = listener.getsockname()[1]
        self.address = join_address(host, self.port)

    @property
    def requests(self) -> int:
        return self._relays.calls.total()

    def expects_requests(self) -> bool:
        """Whether a call may still be on its way. Clients close a connection after its GOAWAY and its last call."""
        return self.connections.recently_used()

    async def start(self, *service_names: str) -> None:
        await super().start(*service_names)
        tls = server_context(credentials.security(), "h2")
        self._accepting = Acceptor(self._listener, partial(Relay, self._relays), tls, self.connections)

    def start_draining(self) -> None:
        """Sends clients elsewhere. The port closes first, or they would connect to it again."""
        self._accepting.close()
        self._relays.start_draining()

    async def stop(self) -> None:
        await super().stop()
        deadline_s = (loop := asyncio.get_running_loop()).time() + _FLUSH_S
        while self._relays.by_peer and loop.time() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
