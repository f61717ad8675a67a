"""The gRPC server that every service has, with the health, reflection and status services."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from splitfire.config import MIB
from splitfire.errors import ConfigError
from splitfire.process import credentials, heartbeat
from splitfire.rpc import health
from splitfire.rpc.auth import Guard
from splitfire.rpc.channels import KEEPALIVE_OPTIONS, PROTOCOL_METADATA, join_address
from splitfire.rpc.interceptors import ClusterInterceptor
from splitfire.rpc.listening import check_bind
from splitfire.rpc.reflection import add_reflection
from splitfire.rpc.tls import read_identity, read_roots
from splitfire.telemetry.streams import dropped_lines
from splitfire.v1 import status_pb2, status_pb2_grpc
from splitfire.v1.status_pb2 import GetStatusRequest, GetStatusResponse, ServiceStatus

MAX_MESSAGE_BYTES = 32 * MIB
MAX_HEADER_BYTES = 64 << 10
HANDSHAKE_TIMEOUT_S = 10
_STATUS_SERVICE = status_pb2.DESCRIPTOR.services_by_name["StatusService"].full_name
_STOP_GRACE_S = 0.5
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # it would let two servers share a port with no error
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
        """Starts serving the added servicers, given by full name. Health says NOT_SERVING until `set_ready`."""
        self._service_names = service_names
        add_reflection(self.server, (*service_names, _STATUS_SERVICE, health.SERVICE_NAME))
        await self.set_ready(False)
        await self.server.start()

    def identify(self, status: ServiceStatus) -> None:
        """Fills in the fields of this process's status that every role has."""
        status.pid, status.address, status.log_lines_dropped = os.getpid(), self.address, dropped_lines()

    async def set_ready(self, ready: bool) -> None:
        if ready:
            heartbeat.start()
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
        security = credentials.security()
        interceptor = ClusterInterceptor(Guard.for_cluster(security.cluster_token), on_mismatch)
        super().__init__(status, interceptor, KEEPALIVE_OPTIONS)
        try:
            if security.tls_cert:
                roots = read_roots(security.tls_ca) if security.tls_ca else None
                tls = grpc.ssl_server_credentials([read_identity(security)], roots, bool(roots))
                self.port = self.server.add_secure_port(join_address(host, port), tls)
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
