"""What every service has: a gRPC server with health, reflection and status, and a main loop."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Sequence

import grpc
import structlog
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitfire.config import MIB, Security
from splitfire.errors import ConfigError
from splitfire.rpc import own, pulse
from splitfire.rpc.auth import AuthInterceptor, Guard
from splitfire.rpc.channels import KEEPALIVE_OPTIONS, join_address
from splitfire.rpc.interceptors import ErrorInterceptor
from splitfire.rpc.listening import check_bind, is_loopback
from splitfire.rpc.tls import read_identity, read_roots
from splitfire.telemetry.logs import configure_logging
from splitfire.telemetry.setup import exporting
from splitfire.v1 import status_pb2, status_pb2_grpc
from splitfire.v1.status_pb2 import GetStatusRequest, GetStatusResponse, ServiceStatus

log = structlog.get_logger()

_STATUS_SERVICE = status_pb2.DESCRIPTOR.services_by_name["StatusService"].full_name
_STOP_GRACE_S = 0.5
_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    ("grpc.so_reuseport", 0),  # it would let two servers share a port in silence
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)


class RpcServer:
    """Binds at once, so that a port in use is reported before any slow work. Make it inside the event loop.

    With `api_keys`, even none, it is a front door. Otherwise its callers are services, and need the cluster token.
    """

    def __init__(
        self,
        host: str,
        port: int,
        status: Callable[[], Awaitable[list[ServiceStatus]]],
        max_request_bytes: int = 32 * MIB,
        api_keys: Sequence[str] | None = None,
    ) -> None:
        check_bind(host, port)
        security = own.security()
        guard = Guard.for_cluster(security.cluster_token) if api_keys is None else Guard.for_api_keys(api_keys)
        if guard.is_open and not is_loopback(host):
            log.warning("listening beyond loopback with no key: anyone can call, unless --api-key is set", host=host)
        self.server = grpc.aio.server(
            interceptors=[AuthInterceptor(guard), ErrorInterceptor()],
            options=(*_OPTIONS, ("grpc.max_receive_message_length", max_request_bytes)),
        )
        try:
            if security.tls_cert:
                # A front door's clients have keys, not certificates.
                roots = read_roots(security.tls_ca) if security.tls_ca and api_keys is None else None
                credentials = grpc.ssl_server_credentials([read_identity(security)], roots, bool(roots))
                self.port = self.server.add_secure_port(join_address(host, port), credentials)
            else:
                self.port = self.server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise ConfigError(f"cannot listen on {join_address(host, port)}") from None
        self.address = join_address(host, self.port)
        self._health = health.aio.HealthServicer()
        self._service_names: tuple[str, ...] = ()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        status_pb2_grpc.add_StatusServiceServicer_to_server(_StatusServicer(self, status), self.server)

    async def start(self, *service_names: str) -> None:
        """Takes the full names of the servicers that were added. Health says NOT_SERVING until `set_ready`."""
        self._service_names = service_names
        names = (*service_names, _STATUS_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        await self.set_ready(False)
        await self.server.start()

    async def set_ready(self, ready: bool) -> None:
        if ready:
            pulse.start()
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._service_names):
            await self._health.set(name, states.SERVING if ready else states.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.server.stop(_STOP_GRACE_S)


class _StatusServicer(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, server: RpcServer, status: Callable[[], Awaitable[list[ServiceStatus]]]) -> None:
        self._server = server
        self._status = status

    async def GetStatus(self, request: GetStatusRequest, context: object) -> GetStatusResponse:
        response = GetStatusResponse(grpc_port=self._server.port, services=await self._status())
        response.services[0].pid = os.getpid()
        response.services[0].address = self._server.address
        return response


def start_process(name: str, security: Security) -> None:
    """What a service's process, or another of a worker's ranks, does before it opens any channel."""
    configure_logging(name)
    own.set_security(security)


def run_service(name: str, main: Callable[[asyncio.Event], Awaitable[None]], security: Security) -> None:
    """Runs `main` to its end. SIGTERM and SIGINT set its event."""
    start_process(name, security)

    async def with_signals() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await main(stopping)

    with exporting(name):
        uvloop.run(with_signals())
