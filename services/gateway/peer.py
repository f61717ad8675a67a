"""A service behind the gateway, which may start later than it, go away and come back."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import grpc
import structlog

from splitfire.rpc.channels import aio_channel
from splitfire.v1.status_pb2 import GetStatusRequest, ServiceStatus
from splitfire.v1.status_pb2_grpc import StatusServiceStub

log = structlog.get_logger()

# Polling is quick while a start or a restart is likely to be under way, since its interval adds to their time.
_QUICK_POLL_S = 0.025
_QUICK_PHASE_S = 10.0
_SLOW_POLL_S = 0.5
_STATUS_TIMEOUT_S = 1.0


class Peer(ABC):
    CALL_TIMEOUT_S = 5.0

    def __init__(self, role: str, address: str, on_change: Callable[[], None]) -> None:
        self.role = role
        self.address = address
        self.ready = False
        self.refusal: str | None = None
        self.channel = aio_channel(address)
        self._status_stub: Any = StatusServiceStub(self.channel)
        self._on_change = on_change
        self._away_since_s = time.monotonic()

    @abstractmethod
    async def attend(self) -> None:
        """Tries once to reach the service, and returns when it is gone. May raise grpc.RpcError."""

    async def keep_connected(self) -> None:
        while True:
            with contextlib.suppress(grpc.RpcError):
                await self.attend()
            recent = time.monotonic() - self._away_since_s < _QUICK_PHASE_S
            await asyncio.sleep(_QUICK_POLL_S if recent and not self.refusal else _SLOW_POLL_S)

    def set_ready(self, ready: bool) -> None:
        if ready == self.ready:
            return
        self.ready, self.refusal, self._away_since_s = ready, None, time.monotonic()
        task = asyncio.current_task()
        if ready:
            log.info("service joined", role=self.role, address=self.address)
        elif not (task and task.cancelling()):  # else it is the gateway that is leaving
            log.warning("service lost", role=self.role, address=self.address)
        self._on_change()

    def set_refused(self, reason: str) -> None:
        if reason != self.refusal:
            self.refusal = reason
            log.error("service refused", role=self.role, address=self.address, reason=reason)
            self._on_change()

    async def status(self) -> ServiceStatus:
        """Its own report, with the address and the state as the gateway sees them."""
        try:
            response = await self._status_stub.GetStatus(GetStatusRequest(), timeout=_STATUS_TIMEOUT_S)
        except grpc.RpcError:
            return ServiceStatus(role=self.role, address=self.address, state="unreachable")
        status: ServiceStatus = response.services[0]
        status.address = self.address
        if self.refusal:
            status.state = f"refused: {self.refusal}"
        elif status.state == "ready" and not self.ready:
            status.state = "starting"
        return status
