"""A service behind the gateway, which may start later than it, go away or fall silent, and come back."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import grpc
import structlog

from splitfire.rpc.channels import ChannelOptions, aio_channel, auth_failure, likely_tls_failure, protocol_mismatch
from splitfire.rpc.discovery import Endpoint
from splitfire.v1.status_pb2 import GetStatusRequest, ServiceStatus
from splitfire.v1.status_pb2_grpc import StatusServiceStub

log = structlog.get_logger()

# Polling is quick while a start or a restart is likely to be under way, since its interval adds to their time.
_QUICK_POLL_S = 0.025
_QUICK_PHASE_S = 10.0
_SLOW_POLL_S = 0.5
_STATUS_TIMEOUT_S = 1.0
_ERASE_TIMEOUT_S = 120.0
# A failure that may or may not be a refusal is taken for one after this many attempts in a row.
_DOUBTFUL_ATTEMPTS = 10

HEARTBEAT_S = 1.0
# Heartbeats are counted, not seconds, so that a pause of the gateway itself counts as only one.
_MAX_MISSED_HEARTBEATS = 5


class Peer(ABC):
    """The connection to one service, with its heartbeat and its state as the gateway sees it."""

    CALL_TIMEOUT_S = 5.0
    CHANNEL_OPTIONS: ChannelOptions = ()

    def __init__(self, role: str, endpoint: Endpoint, on_change: Callable[[], None]) -> None:
        self.role = role
        self.address = endpoint.address
        self.listed = True
        self.connected = False
        self.draining = False
        self.refusal: str | None = None
        self.was_lost = False  # its last connection ended without a drain
        self.channel = aio_channel(endpoint.address, endpoint.server_name, self.CHANNEL_OPTIONS)
        self._status_stub: Any = StatusServiceStub(self.channel)
        self._on_change = on_change
        self._away_since_s = time.monotonic()
        self._missed_heartbeats = 0

    @property
    def ready(self) -> bool:
        """Whether it may be given new work."""
        return self.connected and self.listed and not self.draining

    @property
    def busy(self) -> bool:
        """Whether it has work that should finish there, even if it is no longer listed."""
        return False

    @abstractmethod
    async def run_connection(self) -> None:
        """Tries once to reach the service, and returns when it is gone. May raise grpc.RpcError."""

    @abstractmethod
    async def ping(self) -> None:
        """Returns when the service answers. May raise grpc.RpcError."""

    @abstractmethod
    async def request_erasure(self, timeout_s: float) -> None:
        """Has the service drop its cached KV. May raise grpc.RpcError."""

    @abstractmethod
    async def report_refusal(self) -> None:
        """Tells the service why it is refused, if it has a use for that."""

    async def erase_cache(self) -> str | None:
        """Returns the service's name and the cause, if its cache could not be erased."""
        try:
            await self.request_erasure(_ERASE_TIMEOUT_S)
        except grpc.RpcError as error:
            return f"{self.role} {self.address} ({error.details()})"
        return None

    async def keep_connected(self) -> None:
        """Connects to the service again and again, for as long as it is listed."""
        doubts = 0
        # grpc.aio loses a cancellation that arrives just as a call fails.
        while self.listed and not _cancelling():
            try:
                if mismatch := await self._protocol_mismatch():
                    self.set_refused(mismatch)
                    await self.report_refusal()
                else:
                    await self.run_connection()
                doubts = 0
            except grpc.RpcError as error:
                doubts = doubts + 1 if (doubt := likely_tls_failure(error)) else 0
                self.set_refused(auth_failure(error) or (doubt if doubts >= _DOUBTFUL_ATTEMPTS else None))
            recent = time.monotonic() - self._away_since_s < _QUICK_PHASE_S
            await asyncio.sleep(_QUICK_POLL_S if recent and not self.refusal else _SLOW_POLL_S)

    async def heartbeat(self) -> None:
        """Returns when the service has fallen silent, or is no longer needed."""

        async def listen() -> None:
            with contextlib.suppress(grpc.RpcError):
                await self.ping()
                self._missed_heartbeats = 0

        self._missed_heartbeats, listening = 0, None
        try:
            while self.listed or self.busy:
                await asyncio.sleep(HEARTBEAT_S)
                self._missed_heartbeats += 1
                if self._missed_heartbeats >= _MAX_MISSED_HEARTBEATS:
                    log.warning("service silent", role=self.role, address=self.address)
                    return
                if listening is None or listening.done():
                    listening = asyncio.create_task(listen())
        finally:
            if listening:
                listening.cancel()

    def set_connected(self, connected: bool) -> None:
        if connected == self.connected:
            return
        # A cancellation means that it is the gateway that is leaving.
        self.was_lost = not connected and self.ready and not _cancelling()
        if connected:
            log.info("service joined", role=self.role, address=self.address)
        elif not self.was_lost:
            log.info("service left", role=self.role, address=self.address)
        else:
            log.warning("service lost", role=self.role, address=self.address)
        self.connected, self.draining, self.refusal, self._away_since_s = connected, False, None, time.monotonic()
        self._on_change()

    def set_refused(self, reason: str | None) -> None:
        if reason != self.refusal:
            self.refusal = reason
            if reason:
                log.error("service refused", role=self.role, address=self.address, reason=reason)
            self._on_change()

    async def status(self) -> ServiceStatus:
        """Returns the service's own status, with the address and the state as the gateway sees them."""
        try:
            response = await self._status_stub.GetStatus(GetStatusRequest(), timeout=_STATUS_TIMEOUT_S)
            status: ServiceStatus = response.services[0]
        except grpc.RpcError:
            status = ServiceStatus(role=self.role, state="unreachable")
        status.address = self.address
        if self.refusal:
            status.state = f"refused: {self.refusal}"
        elif status.state == "ready" and not self.ready:
            status.state = "draining" if self.connected or not self.listed else "starting"
        return status

    async def _protocol_mismatch(self) -> str | None:
        call = self._status_stub.GetStatus(GetStatusRequest(), timeout=self.CALL_TIMEOUT_S)
        await call
        return protocol_mismatch(await call.trailing_metadata(), f"the {self.role} service", "the gateway")


def _cancelling() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
