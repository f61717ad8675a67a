"""What every service has: a gRPC server with health, reflection and status, and a main loop."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
import structlog
import uvloop
from grpc_reflection.v1alpha import reflection

from splitfire.config import MIB, Security
from splitfire.errors import ConfigError
from splitfire.rpc import health, own
from splitfire.rpc import heartbeat as pulse
from splitfire.rpc.auth import Guard
from splitfire.rpc.channels import KEEPALIVE_OPTIONS, join_address
from splitfire.rpc.interceptors import ClusterInterceptor
from splitfire.rpc.listening import check_bind
from splitfire.rpc.protocol import PROTOCOL_METADATA
from splitfire.rpc.tls import read_identity, read_roots
from splitfire.telemetry.logs import configure_logging
from splitfire.telemetry.setup import exporting
from splitfire.telemetry.streams import dropped_lines
from splitfire.v1 import status_pb2, status_pb2_grpc
from splitfire.v1.status_pb2 import GetStatusRequest, GetStatusResponse, ServiceStatus

log = structlog.get_logger()

MAX_MESSAGE_BYTES = 32 * MIB
MAX_HEADER_BYTES = 64 << 10
HANDSHAKE_TIMEOUT_S = 10
_MAX_OPEN_FILES = 1 << 16
_STATUS_SERVICE = status_pb2.DESCRIPTOR.services_by_name["StatusService"].full_name
_STOP_GRACE_S = 0.5
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # it would let two servers share a port in silence
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.server_handshake_timeout_ms", 1000 * HANDSHAKE_TIMEOUT_S),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Between the two, gRPC refuses calls at random.
    ("grpc.max_metadata_size", MAX_HEADER_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
)

Statuses = Callable[[], Awaitable[list[ServiceStatus]]]


class BaseServer:
    """A gRPC server with the health, reflection and status services. Make it inside the event loop."""

    def __init__(
        self, status: Statuses, interceptor: grpc.aio.ServerInterceptor, options: Sequence[tuple[str, int]]
    ) -> None:
        self.server = grpc.aio.server(interceptors=[interceptor], options=(*_OPTIONS, *options))
        self.port, self.address = 0, ""  # where callers reach it
        self._health = health.HealthService(self.server)
        self._service_names: tuple[str, ...] = ()
        status_pb2_grpc.add_StatusServiceServicer_to_server(_StatusServicer(self, status), self.server)

    async def start(self, *service_names: str) -> None:
        """Takes the full names of the servicers that were added. Health says NOT_SERVING until `set_ready`."""
        self._service_names = service_names
        names = (*service_names, _STATUS_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        await self.set_ready(False)
        await self.server.start()

    def identify(self, status: ServiceStatus) -> None:
        """Fills in the fields of this process's status that every role has."""
        status.pid, status.address, status.log_lines_dropped = os.getpid(), self.address, dropped_lines()

    async def set_ready(self, ready: bool) -> None:
        if ready:
            pulse.start()
        for name in ("", *self._service_names):
            await self._health.set(name, ready)

    async def stop(self) -> None:
        await self._health.shut_down()
        await self.server.stop(_STOP_GRACE_S)


class RpcServer(BaseServer):
    """The server of a worker or a store, whose callers need the cluster token.

    It binds at once, so that a port in use is reported before any slow work.
    """

    def __init__(
        self, host: str, port: int, status: Statuses, on_mismatch: Callable[[str], None] = lambda _: None
    ) -> None:
        """`on_mismatch` is given the cause whenever a caller speaks another version of the protocol."""
        check_bind(host, port)
        security = own.security()
        interceptor = ClusterInterceptor(Guard.for_cluster(security.cluster_token), on_mismatch)
        super().__init__(status, interceptor, KEEPALIVE_OPTIONS)
        try:
            if security.tls_cert:
                roots = read_roots(security.tls_ca) if security.tls_ca else None
                credentials = grpc.ssl_server_credentials([read_identity(security)], roots, bool(roots))
                self.port = self.server.add_secure_port(join_address(host, port), credentials)
            else:
                self.port = self.server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise ConfigError(f"cannot listen on {join_address(host, port)}") from None
        self.address = join_address(host, self.port)


class _StatusServicer(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, server: BaseServer, status: Statuses) -> None:
        self._server = server
        self._status = status

    async def GetStatus(self, request: GetStatusRequest, context: Any) -> GetStatusResponse:
        response = GetStatusResponse(grpc_port=self._server.port, services=await self._status())
        self._server.identify(response.services[0])
        context.set_trailing_metadata(PROTOCOL_METADATA)
        return response


def _raise_file_limit() -> None:
    """Raises the soft limit on open files, which is often 1,024, since each connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def start_process(name: str, security: Security) -> None:
    """What a service's process, or another of a worker's ranks, does before it opens any channel."""
    configure_logging(name)
    own.set_security(security)
    _raise_file_limit()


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
