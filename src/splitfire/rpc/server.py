"""What every service has: a gRPC server with health, reflection and status, and a main loop."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitfire.config import MIB
from splitfire.errors import ConfigError
from splitfire.rpc.channels import KEEPALIVE_OPTIONS, join_address
from splitfire.rpc.interceptors import ErrorInterceptor
from splitfire.rpc.listening import check_bind
from splitfire.telemetry.logs import configure_logging
from splitfire.v1 import status_pb2, status_pb2_grpc
from splitfire.v1.status_pb2 import GetStatusRequest, GetStatusResponse, ServiceStatus

_STATUS_SERVICE = status_pb2.DESCRIPTOR.services_by_name["StatusService"].full_name
_STOP_GRACE_S = 0.5
_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    ("grpc.so_reuseport", 0),  # it would let two servers share a port in silence
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)


class RpcServer:
    """Binds at once, so that a port in use is reported before any slow work. Make it inside the event loop."""

    def __init__(
        self,
        host: str,
        port: int,
        status: Callable[[], Awaitable[list[ServiceStatus]]],
        max_request_bytes: int = 32 * MIB,
    ) -> None:
        check_bind(host, port)
        self.server = grpc.aio.server(
            interceptors=[ErrorInterceptor()],
            options=(*_OPTIONS, ("grpc.max_receive_message_length", max_request_bytes)),
        )
        try:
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


def run_service(name: str, main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main` to its end. SIGTERM and SIGINT set its event."""
    configure_logging(name)

    async def with_signals() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await main(stopping)

    uvloop.run(with_signals())
