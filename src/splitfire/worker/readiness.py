"""A worker's health status, which deployment tools read to decide whether it may replace another worker."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()

# A gateway repeats its refusal twice a second for as long as it lists the worker.
REFUSAL_LAPSE_S = 10.0
_CHECK_S = 0.25


class Readiness:
    """A loaded worker is ready unless gateways refuse it and none uses it."""

    def __init__(self) -> None:
        self._refusals: dict[str, float] = {}  # when each reason lapses
        self._refused = asyncio.Event()

    @property
    def refused(self) -> bool:
        return bool(self._refusals)

    def refuse(self, reason: str) -> None:
        if reason not in self._refusals:
            log.error("a gateway cannot use this worker", reason=reason)
        self._refusals[reason] = asyncio.get_running_loop().time() + REFUSAL_LAPSE_S
        self._refused.set()

    async def report(self, in_use: Callable[[], bool], set_ready: Callable[[bool], Awaitable[None]]) -> None:
        """Keeps the health status up to date, until cancelled."""
        while True:
            now_s = asyncio.get_running_loop().time()
            self._refusals = {reason: until_s for reason, until_s in self._refusals.items() if until_s > now_s}
            self._refused.clear()
            await set_ready(in_use() or not self.refused)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_S if self.refused else None):
                    await self._refused.wait()
